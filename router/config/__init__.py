"""From a file, flags and the environment to a checked `Config`."""
