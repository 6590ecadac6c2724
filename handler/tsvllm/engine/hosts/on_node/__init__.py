"""Runs on the Ray node that an engine was placed on, and not on the head."""
