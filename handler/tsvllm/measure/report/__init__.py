"""Saves results as JSON, and shows them as text and as HTML."""
