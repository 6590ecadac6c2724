"""Keeps the hashes of a conversation's KV blocks, which the engine would compute on every turn.

A block's hash depends only on the hash before it, its tokens, the cache salt and the adapter.
"""

import threading
from array import array
from collections.abc import Callable
from typing import Any

from tsvllm.engine.cache import Cache

MAX_BYTES = 64 * 1024**2
RUN_BLOCKS = 16  # hashes are kept in runs of this many
_HASH_BYTES = 80

Hasher = Callable[[Any], list[bytes]]


class RememberingHasher:
    """In place of vLLM's, which gives the hashes of the blocks that a request has none for yet."""

    def __init__(self, hasher: Hasher, block_size: int) -> None:
        self._hasher = hasher
        self._run_tokens = RUN_BLOCKS * block_size
        self._runs: Cache[list[bytes]] = Cache(MAX_BYTES)
        self._lock = threading.Lock()  # new requests are hashed on a thread of their own

    def __call__(self, request: Any) -> list[bytes]:
        if request.block_hashes or request.num_tokens < self._run_tokens:
            return self._hasher(request)
        if request.mm_features or request.prompt_embeds is not None:
            return self._hasher(request)
        with self._lock:
            return self._hash_prompt(request)

    def _hash_prompt(self, request: Any) -> list[bytes]:
        tokens, adapter = array("i", request._all_token_ids), request.lora_request
        start = (request.cache_salt, adapter and (adapter.lora_name, adapter.lora_path))
        size, packed = self._run_tokens * tokens.itemsize, tokens.tobytes()
        runs = [packed[at : at + size] for at in range(0, len(packed) - size + 1, size)]
        hashes: list[bytes] = request.block_hashes
        for run in runs:
            if (known := self._runs.get((hashes[-1] if hashes else start, run))) is None:
                break
            hashes += known
        first_new = len(hashes) // RUN_BLOCKS
        whole = hashes + self._hasher(request)
        hashes.clear()  # our caller adds them all
        for index in range(first_new, len(runs)):
            at = index * RUN_BLOCKS
            cost = size + RUN_BLOCKS * _HASH_BYTES + len(request.cache_salt or "")
            key = (whole[at - 1] if at else start, runs[index])
            self._runs.put(key, whole[at : at + RUN_BLOCKS], cost)
        return whole
