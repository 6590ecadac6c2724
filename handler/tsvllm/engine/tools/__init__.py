"""Lets requests with `tools` work on a server that was not told which parser the model needs."""
