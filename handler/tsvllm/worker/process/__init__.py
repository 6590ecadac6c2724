"""The worker's own process: its log, and the monitor that ends its children."""
