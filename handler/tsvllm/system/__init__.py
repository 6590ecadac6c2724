"""Processes, devices and memory of this machine."""
