"""On the PYTHONPATH of the tests' servers. Much of importing vLLM is garbage collection."""

import gc

gc.set_threshold(50_000, 20, 20)
