"""The routes that the plugin passes on to the controller, and the commands' client for them."""
