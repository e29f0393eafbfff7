"""What outlives the process: the state file, the shared key and the cluster's store."""
