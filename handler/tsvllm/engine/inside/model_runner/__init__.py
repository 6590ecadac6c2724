"""Runs in the processes that hold the model, of which an engine has one for each device."""
