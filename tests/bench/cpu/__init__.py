"""What warmroute costs in CPU and memory, beside its peers: `make bench`."""
