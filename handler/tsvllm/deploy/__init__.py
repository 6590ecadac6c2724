"""Packaging, launching, and checks of the machine and the model folder."""
