"""What state each model is in, what is to happen to it, and the table that tells the plugin."""
