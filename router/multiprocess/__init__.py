"""Several gateway processes around one core process, for `gateway_processes` above 1."""
