"""The only package that imports vLLM.

Its code runs in a worker, with three exceptions. `inside/` runs in the engine's own processes,
`hosts/on_node/` on a Ray node, and `options/` in any process. Triton's backend and `bench` also
use `generation/` and `bare.py`.
"""
