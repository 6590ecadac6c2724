"""Loading, comparing and tuning servers."""
