"""What clients get from each model, and how many workers it needs. It decides nothing."""
