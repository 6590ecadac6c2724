"""Starts, watches and stops the servers that are measured."""
