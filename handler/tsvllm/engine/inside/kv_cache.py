"""What the queue and the host cache read of vLLM's KV cache, for every kind of layer.

A layer with full attention keeps every token. One with a window or a state keeps only the blocks
at the end of a conversation, which vLLM leaves in the cache as a checkpoint for the next turn.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from tsvllm.engine.inside import verdicts
from tsvllm.engine.inside.queue.inputs import Sizes

_VERY_LONG = 2**30
# A turn that adds more than this leaves the checkpoint of the turn before it to age in the cache.
_LONGEST_TURN_TOKENS = 4096


class KvCache:
    def __init__(self, scheduler: Any) -> None:
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        groups = self._manager.coordinator.single_type_managers
        self._bounded = [each for each in groups if each.get_num_skipped_tokens(_VERY_LONG + 1)]
        self.sizes = Sizes(
            step_tokens=scheduler.max_num_scheduled_tokens,
            hash_tokens=scheduler.hash_block_size,
            device_blocks=self._pool.num_gpu_blocks,
            blocks_per_token=sum(1 / x.block_size for x in groups if x not in self._bounded),
            checkpoint_blocks=self._checkpoint_blocks,
            draft_blocks=sum(getattr(each, "num_speculative_blocks", 0) for each in groups),
        )
        self.capacity = 0  # in blocks, or 0 if nothing is cached or the size is not known
        if groups and scheduler.cache_config.enable_prefix_caching:
            with verdicts.checking("conversations"):
                self.capacity = self._capacity_with(scheduler.connector)

    def _capacity_with(self, connector: Any) -> int:
        if connector is None:
            return self.sizes.device_blocks
        if type(connector).__name__ != "OffloadingConnector":
            return 0  # only the connector knows how much its store holds
        offloading = connector.connector_scheduler
        ram_tier = getattr(offloading.manager, "primary_tier", offloading.manager)
        # vLLM's connector holds a copy of what the device holds, so the two capacities do not add
        # up.
        host_blocks = ram_tier._num_chunks * offloading.config.blocks_per_chunk
        return max(self.sizes.device_blocks, host_blocks)

    def _checkpoint_blocks(self, tokens: int) -> int:
        return sum(
            -(-tokens // group.block_size)
            - group.get_num_skipped_tokens(tokens) // group.block_size
            for group in self._bounded
        )

    @property
    def free_blocks(self) -> int:
        """The number of free blocks, including cached ones that no request uses now."""
        return self._pool.get_num_free_blocks()

    def cached_tokens(self, request: Any) -> int:
        find = self._manager.coordinator.find_longest_cache_hit
        return find(request.block_hashes, request.num_tokens - 1)[1]

    def blocks_of(self, request: Any) -> list[Any]:
        groups = self._manager.get_blocks(request.request_id).blocks
        return [block for group in groups for block in reversed(group)]

    def block_ids(self, request: Any) -> Iterable[int]:
        return chain.from_iterable(self._manager.get_block_ids(request.request_id))

    def checkpoint_ids(self, request: Any) -> Iterator[int]:
        """The checkpoint at the prompt's end, whose blocks the request frees as it goes on."""
        for group in self._bounded:
            end = request.num_prompt_tokens
            start = group.get_num_skipped_tokens(max(1, end - 2 * group.block_size))
            for block_hash in self._hashes(request, group, start, end):
                if block := self._pool.cached_block_hash_to_block.get_one_block(block_hash):
                    yield block.block_id

    def outdated_hashes(self, request: Any, cached_tokens: int) -> Iterator[bytes]:
        """The hashes of checkpoints before the one that the request has started from."""
        for group in self._bounded if cached_tokens else ():
            end = group.get_num_skipped_tokens(cached_tokens)
            yield from self._hashes(request, group, max(0, end - _LONGEST_TURN_TOKENS), end)

    def _hashes(self, request: Any, group: Any, start: int, end: int) -> Iterator[bytes]:
        from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

        size = self.sizes.hash_tokens
        for block_hash in request.block_hashes[start // size : end // size]:
            yield make_block_hash_with_group_id(block_hash, group.kv_cache_group_id)

    def evict_first(self, blocks: list[Any]) -> None:
        """Moves those of the blocks that no request uses to the front of the eviction order."""
        free = [block for block in blocks if block.ref_cnt == 0 and not block.is_null]
        for block in free:
            self._pool.free_block_queue.remove(block)
        self._pool.free_block_queue.prepend_n(free)
