"""A cheaper way for ordinary completions and chats, with the same replies as vLLM's."""
