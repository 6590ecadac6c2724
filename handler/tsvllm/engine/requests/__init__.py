"""Keeps the requests that are in the engine, so that they outlive it."""
