"""Who used how much, and the latest requests."""
