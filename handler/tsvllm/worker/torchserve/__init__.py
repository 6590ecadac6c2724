"""What the worker knows of TorchServe: its wire format, its Python host and its devices."""
