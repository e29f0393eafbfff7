"""The selector's part in a cluster of routers."""
