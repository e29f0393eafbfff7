"""Simulated engines, shared by the demo, the tests, the replay and the benchmarks."""
