"""Adds, upgrades and removes models, for a command or for an edit of the server's file."""
