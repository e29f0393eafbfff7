"""Step one: find out who is asking, let the request in, and read and decode its body."""
