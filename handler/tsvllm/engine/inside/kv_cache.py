"""What the queue reads of vLLM's KV cache, and how it keeps a batch from filling it."""

from typing import Any

from tsvllm.engine.inside import verdicts
from tsvllm.engine.inside.queue.policy import Sizes


class KvCache:
    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        config, device_tokens = scheduler.kv_cache_config, 0
        if config.kv_cache_groups:  # an encoder has none
            device_tokens, _ = get_kv_cache_capacity(scheduler.vllm_config, config)
        self._tokens_per_block = device_tokens / config.num_blocks
        self._host = getattr(scheduler.connector, "connector_scheduler", None)
        if type(scheduler.connector).__name__ != "OffloadingConnector":
            self._host = None
        whole_tokens = 0
        # Behind another connector there is a store whose size only it knows.
        if scheduler.cache_config.enable_prefix_caching and (self._host or not scheduler.connector):
            with verdicts.checking("conversations"):
                # The host holds a copy of what the device holds, so the two do not add up.
                whole_tokens = max(device_tokens, self._host_tokens())
        step_tokens, block_tokens = scheduler.max_num_scheduled_tokens, scheduler.hash_block_size
        self.sizes = Sizes(step_tokens, device_tokens, whole_tokens, block_tokens)

    def _host_tokens(self) -> int:
        if not self._host:
            return 0
        blocks = self._host.manager._num_chunks * self._host.config.blocks_per_chunk
        return int(blocks * self._tokens_per_block)

    @property
    def free_tokens(self) -> float:
        if not self._tokens_per_block:
            return float("inf")
        return self._pool.get_num_free_blocks() * self._tokens_per_block

    def keep_off_the_host(self, request: Any) -> None:
        if self._host:
            request.kv_transfer_params = {"max_offload_tokens": 0} | (
                request.kv_transfer_params or {}
            )

    def blocks_of(self, request: Any) -> list[Any]:
        groups = self._manager.get_blocks(request.request_id).blocks
        return [block for group in groups for block in reversed(group)]

    def evict_first(self, blocks: list[Any]) -> None:
        """Those of the blocks that nobody uses now are the next to be given out."""
        free = [block for block in blocks if block.ref_cnt == 0 and not block.is_null]
        for block in free:
            self._pool.free_block_queue.remove(block)
        self._pool.free_block_queue.prepend_n(free)
