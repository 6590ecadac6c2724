"""Triton's generate protocol: its tensors, its requests and its HTTP routes."""
