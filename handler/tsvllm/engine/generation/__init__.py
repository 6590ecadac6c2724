"""Generates from one prompt with no OpenAI route between, as Triton's models do."""
