"""Code that runs inside the engine's own processes, which load it as a vLLM plugin."""
