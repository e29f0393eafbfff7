"""What each target is doing: the table of loads, and the open bookings."""
