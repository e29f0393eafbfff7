"""Images, sound and video in a prompt: finding them, and asking a worker for their tokens."""
