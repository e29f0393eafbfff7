"""`make soak`. docs/reliability.md has the method."""
