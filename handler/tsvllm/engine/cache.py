"""A mapping that holds a bounded number of bytes, and drops what was used least recently."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
# What Python spends on one entry, apart from its contents.
_ENTRY_BYTES = 400


class Cache(Generic[T]):
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        """`size` is that of the key and the value. One entry never displaces most of the others."""
        size += _ENTRY_BYTES
        if size > self._max_bytes // 4:
            return
        _, replaced = self._entries.pop(key, (None, 0))
        self._entries[key] = value, size
        self._bytes += size - replaced
        while self._bytes > self._max_bytes:
            _, (_, dropped) = self._entries.popitem(last=False)
            self._bytes -= dropped
