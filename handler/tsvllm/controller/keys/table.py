"""The keys that are in force. It follows the keys file, which the plugin never reads."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tsvllm.config.document import parse_document
from tsvllm.config.text import read_text
from tsvllm.controller.keys.file import Key, parse_keys
from tsvllm.controller.usage.periods import Span, end_of, in_utc
from tsvllm.controller.usage.spending import Spending
from tsvllm.errors import ConfigError

log = logging.getLogger("tsvllm")

_POLL_EVERY_S = 0.25
_UNCHANGED_FOR_S = 0.1

Entry = dict[str, Any]  # one key, as the plugin takes it


class KeyTable:
    """Calls `publish` with all the entries when `run` starts, and whenever one changes."""

    def __init__(
        self,
        path: Path | None,
        spending: Spending,
        publish: Callable[[list[Entry]], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._path = path
        self._spending = spending
        self._publish = publish
        self._clock = clock
        self._keys: dict[str, Key] = {}
        self._text = self._problem = ""
        if path:
            self._text = read_text(path)
            self._put_in_force(parse_keys(parse_document(path, self._text)))

    def get(self, name: str) -> Key | None:
        """The key's settings, or None if the file has no such name, as for a fixed key."""
        return self._keys.get(name)

    def tokens_left(self, name: str) -> int | None:
        """What is left of the key's tighter budget, or None if it has no budget."""
        key = self._keys.get(name)
        return min(self._left_of_budgets(name, key).values(), default=None) if key else None

    def why_spent(self, name: str) -> str | None:
        """None if the key has tokens left, or no budget."""
        if self.tokens_left(name) != 0:
            return None
        return self._tighter_budget(name, self._keys[name])["problem"]

    def entries(self) -> list[Entry]:
        self._spending.turn_periods(self._clock())
        return [self._entry(name, key) for name, key in self._keys.items()]

    async def run(self) -> None:
        if not self._path:
            return
        published = None
        while True:
            self._spending.turn_periods(self._clock())
            if published != (current := (self._keys, self._spending.revision)):
                self._publish(self.entries())
                published = current
            await asyncio.sleep(_POLL_EVERY_S)
            await self._follow(self._path)

    async def _follow(self, path: Path) -> None:
        try:
            if (text := await asyncio.to_thread(read_text, path)) == self._text:
                return
            # A half-written file may be valid and lack a limit, so we read it until it is stable.
            await asyncio.sleep(_UNCHANGED_FOR_S)
            if text != await asyncio.to_thread(read_text, path):
                return
            self._text = text
            self._put_in_force(
                await asyncio.to_thread(lambda: parse_keys(parse_document(path, text)))
            )
        except ConfigError as error:
            if str(error) != self._problem:
                log.error("the last good keys stay in force: %s", error)
            self._problem = str(error)

    def _put_in_force(self, keys: dict[str, Key]) -> None:
        self._keys, self._problem = keys, ""
        self._spending.teams |= {name: key.team for name, key in keys.items()}
        log.info("keys in force from %s: %d", self._path, len(keys))

    def _entry(self, name: str, key: Key) -> Entry:
        return {
            "name": name,
            "sha256": key.sha256,
            "role": key.role,
            "cache_scope": key.cache_scope,
            "weight": key.weight,
            "models": list(key.models),
            "max_in_flight": key.max_in_flight,
            "tokens_per_minute": key.tokens_per_minute,
            "expires_at": int(key.expires_at),
            "rate_resets_at": self._spending.rate_resets_at.get(name, 0),
            "budget": self._tighter_budget(name, key) if key.budgets else None,
        }

    def _left_of_budgets(self, name: str, key: Key) -> dict[Span, int]:
        used = self._spending.used
        return {span: max(0, tokens - used(name, span)) for span, tokens in key.budgets.items()}

    def _tighter_budget(self, name: str, key: Key) -> dict[str, Any]:
        left = self._left_of_budgets(name, key)
        # If both are spent, the month's comes first: a new day would not help.
        span = min(reversed(left), key=lambda span: left[span])
        resets_at = end_of(span, self._spending.starts[span])
        spent = f"The key '{name}' has used its {key.budgets[span]} tokens a {span}"
        when = f"It can be used again from {in_utc(resets_at):%Y-%m-%d %H:%M} UTC."
        return {
            "stop_at": self._spending.stop_at(name, span, key.budgets[span]),
            "problem": f"{spent} (tokens_per_{span}). {when}",
            "resets_at": resets_at,
        }
