"""Starts a server, and changes a running one."""
