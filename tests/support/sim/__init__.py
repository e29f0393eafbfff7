"""What tests add to the simulated engine: faults, a memory of requests, images and gRPC."""
