"""Keeps the hashes of a conversation's KV blocks, which the engine would compute on every turn.

A block's hash depends only on the hash before it, its tokens, the cache salt and the adapter.
"""

import hashlib
import threading
from array import array
from collections.abc import Callable, Hashable
from typing import Any

from cachetools import LRUCache

from tsvllm.engine.features import Broken

MAX_BYTES = 64 * 1024**2
RUN_BLOCKS = 16  # hashes are kept in runs of this many
# What Python spends on one hash, and on an entry apart from its contents.
_HASH_BYTES, _ENTRY_BYTES = 80, 400

Hasher = Callable[[Any], list[bytes]]


class RememberingHasher:
    """Replaces vLLM's block hasher, which hashes the blocks that a request has no hash for yet."""

    def __init__(self, hasher: Hasher, block_size: int) -> None:
        self.usual = hasher
        self._run_tokens = RUN_BLOCKS * block_size
        run_bytes = 4 * self._run_tokens + RUN_BLOCKS * _HASH_BYTES + _ENTRY_BYTES
        self._runs: LRUCache[Hashable, list[bytes]] = LRUCache(MAX_BYTES // run_bytes)
        self._lock = threading.Lock()  # new requests are hashed on a thread of their own

    def __call__(self, request: Any) -> list[bytes]:
        if request.block_hashes or request.num_tokens < self._run_tokens:
            return self.usual(request)
        if request.mm_features or request.prompt_embeds is not None:
            return self.usual(request)
        with self._lock:
            return self._hash_prompt(request)

    def _hash_prompt(self, request: Any) -> list[bytes]:
        tokens, adapter = array("i", request._all_token_ids), request.lora_request
        sender = (request.cache_salt, adapter and (adapter.lora_name, adapter.lora_path))
        start = hashlib.sha256(ascii(sender).encode()).digest()  # a salt can be long
        size, packed = self._run_tokens * tokens.itemsize, tokens.tobytes()
        runs = [packed[at : at + size] for at in range(0, len(packed) - size + 1, size)]
        hashes: list[bytes] = request.block_hashes
        for run in runs:
            if (known := self._runs.get((hashes[-1] if hashes else start, run))) is None:
                break
            hashes += known
        first_new = len(hashes) // RUN_BLOCKS
        whole = hashes + self.usual(request)
        hashes.clear()  # our caller adds them all
        for index in range(first_new, len(runs)):
            at = index * RUN_BLOCKS
            self._runs[whole[at - 1] if at else start, runs[index]] = whole[at : at + RUN_BLOCKS]
        return whole

    def check(self) -> None:
        """Raises unless requests that share a beginning get the hashes that vLLM gives them."""
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest
        from vllm.v1.request import Request

        shared = [1] * self._run_tokens
        senders = [{}, {"cache_salt": "a"}, {"lora_request": LoRARequest("a", 1, "/a")}]
        for number, sender in enumerate(senders * 2):
            tokens = shared + [number] * (self._run_tokens + 3)
            ours, theirs = (
                Request(str(number), tokens, SamplingParams(), None, block_hasher=each, **sender)
                for each in (self, self.usual)
            )
            if not theirs.block_hashes or ours.block_hashes != theirs.block_hashes:
                raise Broken("a block's hash here depends on more than the tokens up to its end")
