"""Named API keys, kept in one file."""
