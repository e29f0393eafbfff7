"""The admin port: workers, the supervisor and metrics, on Quart-Trio and Hypercorn."""
