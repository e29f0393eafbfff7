"""`make soak`. docs/benchmarks.md has the method."""
