"""TorchServe's Java front end: our plugin's source, and the settings that it starts with."""
