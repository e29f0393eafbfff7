"""What every actor is made of: mailboxes, replies, snapshots, deadlines and the supervisor."""
