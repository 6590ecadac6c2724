"""Copies KV blocks between the device and host RAM, in each of the model's processes.

The copies run on CUDA streams of their own, in parallel with the step that requested them. A step
waits only for those whose blocks it uses.
"""

import ctypes
import mmap
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from tsvllm.engine.inside.host_cache import Copies

# RAM is taken a segment at a time, on a thread that stays a few segments ahead of the need.
_SEGMENT_BYTES = 256 * 1024**2
_SEGMENTS_AHEAD = 8
_PIN_FOR_ALL_DEVICES = 1


class Span(NamedTuple):
    """A contiguous part of the first block. That of each later block is a stride further on."""

    stride: int
    address: int
    size: int


def spans_of(caches: Iterable[Any], num_blocks: int) -> list[Span]:
    """Layers of different kinds view the same memory in their own shapes, so spans are merged."""
    merged: list[Span] = []
    for span in sorted({span for cache in caches for span in _layer_spans(cache, num_blocks)}):
        last = merged[-1] if merged else None
        if last and last.stride == span.stride and span.address <= last.address + last.size:
            merged[-1] = last._replace(size=max(last.size, span.address + span.size - last.address))
        else:
            merged.append(span)
    return merged


def _layer_spans(cache: Any, num_blocks: int) -> Iterator[Span]:
    blocks = cache.unflatten(0, (num_blocks, -1))
    stride, *strides = (each * cache.element_size() for each in blocks.stride())
    axes = list(zip(blocks.shape[1:], strides, strict=True))
    size = cache.element_size() + sum((n - 1) * step for n, step in axes if step < stride)
    # In some layouts an axis, such as that of the heads, lies outside the axis of the blocks.
    for offsets in product(*(range(0, n * step, step) for n, step in axes if step >= stride)):
        yield Span(stride, cache.data_ptr() + sum(offsets), size)


class CpuCopier:
    """For a model on the CPU, where each copy is over when its call returns."""

    def __init__(self, caches: list[Any], num_blocks: int) -> None:
        self._strides, self._addresses, self._sizes = np.array(spans_of(caches, num_blocks)).T
        self.block_bytes = int(self._sizes.sum())
        self._slots_per_segment = max(1, _SEGMENT_BYTES // self.block_bytes)
        self._segments: list[Future[Any]] = []
        self._allocator = ThreadPoolExecutor(1, "host-cache")

    def before_step(self, copies: Copies | None) -> None:
        if copies:
            self._copy(copies.stores, to_host=True)
            for load in copies.loads.values():
                self._copy(load, to_host=False)

    def free(self) -> None:
        self._segments.clear()

    def _copy(self, pairs: Mapping[int, int], to_host: bool) -> None:
        if not pairs:
            return
        slots, blocks = np.array(list(pairs.items())).T
        segments, rows = np.divmod(slots, self._slots_per_segment)
        starts = self._segment_addresses(int(segments.max()) + 1)[segments]
        offsets = np.cumsum(self._sizes) - self._sizes
        on_host = ((starts + rows * self.block_bytes)[:, None] + offsets).ravel()
        on_device = (blocks[:, None] * self._strides + self._addresses).ravel()
        ends = (on_device, on_host) if to_host else (on_host, on_device)
        self._move(*ends, np.tile(self._sizes, len(pairs)))

    def _move(self, sources: Any, targets: Any, sizes: Any) -> None:
        for each in np.stack([targets, sources, sizes], axis=1).tolist():
            ctypes.memmove(*each)

    def _segment_addresses(self, count: int) -> Any:
        while len(self._segments) < count + min(count - 1, _SEGMENTS_AHEAD):
            self._segments.append(self._allocator.submit(self._new_segment))
        return np.array([each.result().data_ptr() for each in self._segments[:count]])

    def _new_segment(self) -> Any:
        size = self._slots_per_segment * self.block_bytes
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.madvise(mmap.MADV_DONTFORK)
        return torch.frombuffer(memory, dtype=torch.uint8)


class CudaCopier(CpuCopier):
    def __init__(self, caches: list[Any], num_blocks: int) -> None:
        super().__init__(caches, num_blocks)
        self._device = caches[0].device
        self._stores, self._loads = torch.cuda.Stream(), torch.cuda.Stream()
        self._is_storing = False
        self._loads_ended: dict[int, Any] = {}

    def before_step(self, copies: Copies | None) -> None:
        if not (copies or self._is_storing):
            return
        step = torch.cuda.current_stream()
        step.wait_stream(self._stores)  # this step may reuse the blocks that the last one stored
        self._is_storing = bool(copies and copies.stores)
        if not copies:
            return
        for number in copies.awaited_loads:
            step.wait_event(self._loads_ended.pop(number))
        self._stores.wait_stream(step)
        with torch.cuda.stream(self._stores):
            self._copy(copies.stores, to_host=True)
        if copies.step_reuses_stored_blocks:
            step.wait_stream(self._stores)
        self._loads.wait_stream(self._stores)  # a load's blocks may be among those just stored
        with torch.cuda.stream(self._loads):
            for number, load in copies.loads.items():
                self._copy(load, to_host=False)
                self._loads_ended[number] = self._loads.record_event()

    def free(self) -> None:
        torch.cuda.synchronize()
        for segment in self._segments:
            torch.cuda.cudart().cudaHostUnregister(segment.result().data_ptr())
        super().free()

    def _move(self, sources: Any, targets: Any, sizes: Any) -> None:
        from vllm._custom_ops import swap_blocks_batch

        swap_blocks_batch(*map(torch.from_numpy, (sources, targets, sizes)))

    def _new_segment(self) -> Any:
        segment = super()._new_segment()
        # CUDA would fault the pages in while it holds a lock that every kernel's launch needs.
        ctypes.memset(segment.data_ptr(), 0, len(segment))
        torch.cuda.set_device(self._device)
        pin = torch.cuda.cudart().cudaHostRegister
        torch.cuda.check_error(pin(segment.data_ptr(), len(segment), _PIN_FOR_ALL_DEVICES))
        return segment
