"""From a client's body to what a gRPC worker takes: tokens, sampling and constraints."""
