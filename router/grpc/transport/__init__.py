"""Makes a request's calls, and shows them to the gateway as an HTTP response."""
