"""Decides who runs next in an engine. It is plain Python: `inside/scheduler.py` ties it to vLLM."""
