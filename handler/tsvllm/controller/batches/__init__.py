"""OpenAI's Files and Batch APIs, and Anthropic's batches. `service.py` has a batch's life."""
