"""Saves results as JSON, and shows them as tables and charts."""
