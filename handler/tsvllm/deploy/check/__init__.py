"""What can be known of a config and a machine without loading weights."""
