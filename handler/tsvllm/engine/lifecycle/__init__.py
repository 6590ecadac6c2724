"""Starts engines, puts them to sleep and replaces them. Only `process` touches vLLM."""
