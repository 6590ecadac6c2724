"""Starts engines, puts them to sleep and replaces them. `supervisor.py` leads to the rest."""
