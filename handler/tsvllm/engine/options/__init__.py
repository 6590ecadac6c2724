"""Asks vLLM about options and models. It needs no engine, and runs in any of our processes."""
