"""Triton's protocol and model repositories."""
