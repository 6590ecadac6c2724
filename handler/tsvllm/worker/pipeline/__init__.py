"""The stages that one request passes inside the worker."""
