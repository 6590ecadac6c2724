"""A model that is another server. Nothing here imports vLLM."""
