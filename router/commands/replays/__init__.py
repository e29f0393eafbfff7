"""The parts of `warmroute replay`."""
