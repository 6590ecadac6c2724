"""The worker's own process: its log, and the guardian that ends its children."""
