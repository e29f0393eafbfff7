"""Which cached contexts are about to be used again, and what a new prompt would evict."""
