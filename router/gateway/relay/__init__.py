"""Step four: pass the worker's answer to the client."""
