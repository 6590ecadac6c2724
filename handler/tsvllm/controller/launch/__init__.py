"""Starts and stops a server: its ports, TLS, TorchServe, and what the terminal shows."""
