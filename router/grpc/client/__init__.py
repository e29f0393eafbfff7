"""A gRPC client on h2 and trio. Messages are bytes here: what they mean is for `router.engines`."""
