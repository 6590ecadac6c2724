"""Writes model folders for TorchServe."""
