"""Keeps in host RAM the KV blocks of conversations that the device is about to evict.

A block comes back under its own hash just before vLLM looks a prompt up, so vLLM sees an ordinary
hit in its prefix cache, whatever kind of layer the block belongs to. The host first evicts the
blocks that the device also has, so the two capacities add up. This is the scheduler's side, which
does the bookkeeping. `block_copies.py` moves the bytes.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tsvllm.system import machine

# The cache grows to half of the RAM that is free, and always leaves this part of all the RAM.
_RESERVED_RAM = 0.1
# A load runs beside other requests' steps for about as long as it takes at this speed.
_BYTES_PER_S = 25e9


@dataclass
class Copies:
    """The copies that the model's processes make during one step.

    Each mapping goes from a slot in host RAM to the id of a block on the device.
    """

    stores: dict[int, int] = field(default_factory=dict)
    step_reuses_stored_blocks: bool = False
    loads: dict[int, dict[int, int]] = field(default_factory=dict)  # by the load's number
    awaited_loads: list[int] = field(default_factory=list)  # the step may read their blocks


@dataclass(eq=False, slots=True)
class _HostBlock:
    slot: int
    hashes: tuple[bytes, ...]
    num_tokens: int | None
    is_loading: bool = False
    # vLLM's lookup reads these of a block.
    block_id = -1
    is_null = False


@dataclass
class _Load:
    number: int
    sources: list[_HostBlock]
    targets: list[Any]
    held: list[Any]  # the rest of the prefix, which is on the device and must stay there
    ends_at: float


class HostCache:
    def __init__(
        self, manager: Any, block_bytes: int, max_bytes: int | None, clock: Callable[[], float]
    ) -> None:
        self._coordinator, self._pool = manager.coordinator, manager.block_pool
        self._block_bytes, self._max_bytes, self._clock = block_bytes, max_bytes, clock
        self._by_hash: dict[bytes, _HostBlock] = {}
        self._evictable: OrderedDict[int, _HostBlock] = OrderedDict()  # by slot, the oldest first
        self._used_slots = self._allocated_blocks = 0
        self._wanted: set[int] = set()  # the device's blocks that a next turn would hit
        self._loads: dict[str, _Load] = {}
        self._load_numbers = count()
        self._copies = Copies()
        self._measure_ram()
        self._allocate, self._reset = self._pool.get_new_blocks, self._pool.reset_prefix_cache
        self._pool.get_new_blocks = self._allocate_for_step
        self._pool.reset_prefix_cache = self._reset_both

    def _measure_ram(self) -> None:
        """RAM is taken only as it is needed, by when other programs may have taken some too."""
        ram = machine.cpu()
        available = self._used_slots * self._block_bytes + ram.free_bytes
        limit = min(self._max_bytes or available / 2, available - _RESERVED_RAM * ram.total_bytes)
        self.capacity = max(self._used_slots, int(limit // self._block_bytes))
        self._measured_at = self._clock()

    def keep(self, block_ids: Iterable[int]) -> None:
        """These blocks go to the host when the device evicts them. Others are just lost."""
        self._wanted.update(block_ids)

    def forget(self, hashes: Iterable[bytes]) -> None:
        """No request is likely to hit the blocks with these hashes again."""
        for block_hash in hashes:
            if block := self._pool.cached_block_hash_to_block.get_one_block(block_hash):
                self._wanted.discard(block.block_id)
            if (copy := self._by_hash.get(block_hash)) and not copy.is_loading:
                self._evictable.move_to_end(copy.slot, last=False)

    def is_loading(self, request: Any) -> bool:
        return request.request_id in self._loads

    def is_ready(self, request: Any) -> bool:
        """Returns False while the request's cached prefix is being copied to the device.

        It also starts that copy, if one is needed.
        """
        if not self._by_hash or request.num_computed_tokens:
            return True
        if self.is_loading(request):
            return False
        prefix, _ = self.look_up(request)
        sources = [block for block in prefix if isinstance(block, _HostBlock)]
        if not sources:
            return True
        if any(block.is_loading for block in sources):
            return False
        held = [block for block in prefix if not isinstance(block, _HostBlock)]
        if len(sources) + sum(not x.ref_cnt for x in held) > self._pool.get_num_free_blocks():
            return True  # vLLM finds no memory for it either, and keeps it first in the queue
        self._loads[request.request_id] = self._begin_load(sources, held)
        return False

    def look_up(self, request: Any) -> tuple[list[Any], int]:
        """The blocks and tokens that vLLM would hit if the host's blocks were on the device."""
        on_device = self._pool.cached_block_hash_to_block
        self._pool.cached_block_hash_to_block = _BothCaches(on_device.get_one_block, self._by_hash)
        try:
            groups, tokens, *_ = self._coordinator.find_longest_cache_hit(
                request.block_hashes, request.num_tokens - 1
            )
        finally:
            self._pool.cached_block_hash_to_block = on_device
        return [block for group in groups for block in group if not block.is_null], tokens

    def _begin_load(self, sources: list[_HostBlock], held: list[Any]) -> _Load:
        for source in sources:
            source.is_loading = True
            del self._evictable[source.slot]
        self._pool.touch(held)
        stored_before = len(self._copies.stores)
        targets = self._store_and_allocate(len(sources))
        copied_bytes = (len(sources) + len(self._copies.stores) - stored_before) * self._block_bytes
        begins_at = max([self._clock(), *(each.ends_at for each in self._loads.values())])
        number = next(self._load_numbers)
        self._copies.loads[number] = {
            source.slot: target.block_id for source, target in zip(sources, targets, strict=True)
        }
        return _Load(number, sources, targets, held, begins_at + copied_bytes / _BYTES_PER_S)

    def begin_step(self, is_idle: bool) -> None:
        """Ends the loads that are due. The step waits for any that is not really over yet."""
        now = math.inf if is_idle else self._clock()
        for request_id, load in list(self._loads.items()):
            if load.ends_at <= now:
                self._end_load(self._loads.pop(request_id))
                # The other loads continue during this step.
                now = min(now, load.ends_at) if is_idle else now

    def _end_load(self, load: _Load) -> None:
        self._copies.awaited_loads.append(load.number)
        for source, target in zip(load.sources, load.targets, strict=True):
            for block_hash in source.hashes:
                self._pool._insert_block_hash(block_hash, target, source.num_tokens)
            self._wanted.add(target.block_id)
            # The host's copy saves storing the block again, but only while no other needs its slot.
            source.is_loading = False
            self._evictable[source.slot] = source
            self._evictable.move_to_end(source.slot, last=False)
        self._pool.free_blocks(reversed(load.held + load.targets))

    def end_step(self, step_blocks: int) -> Copies | None:
        """Stores ahead of time what the next step is likely to evict, so that it need not wait."""
        ahead, self._allocated_blocks = min(2 * self._allocated_blocks, step_blocks), 0
        self._store_next_victims(ahead)
        copies, self._copies = self._copies, Copies()
        if copies.stores and self._clock() - self._measured_at > 1:
            self._measure_ram()
        return copies if copies.stores or copies.loads or copies.awaited_loads else None

    def _allocate_for_step(self, num_blocks: int) -> list[Any]:
        stores = self._copies.stores
        blocks = self._store_and_allocate(num_blocks)
        if stores and not {block.block_id for block in blocks}.isdisjoint(stores.values()):
            self._copies.step_reuses_stored_blocks = True
        return blocks

    def _store_and_allocate(self, num_blocks: int) -> list[Any]:
        self._allocated_blocks += num_blocks
        self._store_next_victims(num_blocks)
        return self._allocate(num_blocks)

    def _store_next_victims(self, num_blocks: int) -> None:
        if not self._wanted:
            return
        # vLLM may hash a checkpoint and free it in the very step that has yet to compute it.
        uncomputed = getattr(self._pool, "_unmaterialized_block_ids", ())
        block = self._pool.free_block_queue.fake_free_list_head
        for _ in range(min(num_blocks, self._pool.get_num_free_blocks())):
            block = block.next_free_block
            if block.block_id in self._wanted and block.block_id not in uncomputed:
                self._wanted.remove(block.block_id)
                self._store(block)

    def _store(self, block: Any) -> None:
        if block.block_hash is None:
            return
        if copy := self._by_hash.get(block.block_hash):
            if not copy.is_loading:
                self._evictable.move_to_end(copy.slot)
        elif (slot := self._take_slot()) is not None:
            others = self._pool.cached_block_hashes_by_block.get(block.block_id, ())
            copy = _HostBlock(slot, (block.block_hash, *others), block.block_hash_num_tokens)
            self._by_hash.update(dict.fromkeys(copy.hashes, copy))
            self._evictable[slot] = copy
            self._copies.stores[slot] = block.block_id

    def _take_slot(self) -> int | None:
        if self._used_slots < self.capacity:
            self._used_slots += 1
            return self._used_slots - 1
        if not self._evictable:
            return None
        slot, oldest = self._evictable.popitem(last=False)
        for block_hash in oldest.hashes:
            if self._by_hash.get(block_hash) is oldest:
                del self._by_hash[block_hash]
        return slot

    def evict_from_device(self) -> None:
        """Moves the free blocks that we keep from the device to the host, for a startup check."""
        block_ids = {each for each in self._wanted if not self._pool.blocks[each].ref_cnt}
        for block_id in block_ids:
            self._store(self._pool.blocks[block_id])
        self._wanted -= block_ids
        self._pool.evict_blocks(block_ids)
        self._copies.step_reuses_stored_blocks = True

    def clear(self) -> None:
        for load in self._loads.values():
            self._pool.free_blocks(load.held + load.targets)
            self._copies.awaited_loads.append(load.number)
        for each in (self._loads, self._by_hash, self._evictable, self._wanted):
            each.clear()
        self._used_slots = 0

    def _reset_both(self) -> bool:
        self.clear()
        return self._reset()


@dataclass
class _BothCaches:
    """Stands in for the map from hashes to blocks, of which vLLM's lookup calls one method."""

    on_device: Callable[[bytes], Any]
    on_host: dict[bytes, _HostBlock]

    def get_one_block(self, block_hash: bytes) -> Any:
        return self.on_device(block_hash) or self.on_host.get(block_hash)
