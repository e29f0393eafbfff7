"""When a request goes: the queue, its classes, and the reasons to hold a request."""
