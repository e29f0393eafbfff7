"""What each cache holds, which of that will be used again, and what a new prompt would evict."""
