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
        self.path = path
        self._spending = spending
        self._publish = publish
        self._clock = clock
        self.keys: dict[str, Key] = {}
        self.problem = ""  # why the file, as it is now, is not in force
        self._text: str | None = None  # None while the file cannot be read
        self._published: object = None
        self._following = asyncio.Lock()
        if path:
            self._text = read_text(path)
            self._put_in_force(_parse(path, self._text))

    def get(self, name: str) -> Key | None:
        """The key's settings, or None if the file has no such name, as for a fixed key."""
        return self.keys.get(name)

    def tokens_left(self, name: str) -> int | None:
        """What is left of the key's tighter budget, or None if it has no budget."""
        key = self.keys.get(name)
        return min(self._left_of_budgets(name, key).values(), default=None) if key else None

    def why_spent(self, name: str) -> str | None:
        """None if the key has tokens left, or no budget."""
        if self.tokens_left(name) != 0:
            return None
        return self._tighter_budget(name, self.keys[name])["problem"]

    def entries(self) -> list[Entry]:
        self._spending.turn_periods(self._clock())
        return [self._entry(name, key) for name, key in self.keys.items()]

    def budgets(self, name: str) -> list[dict[str, Any]]:
        spending, key = self._spending, self.keys.get(name)
        return [
            {"span": span, "tokens": tokens, "used": spending.used(name, span)}
            | {"resets_at": end_of(span, spending.starts[span])}
            for span, tokens in (key.budgets if key else {}).items()
        ]

    async def run(self) -> None:
        while self.path:
            self._publish_changes()
            await asyncio.sleep(_POLL_EVERY_S)
            await self.follow()

    async def follow(self) -> None:
        """Reads the file now, and returns once its keys are published or `problem` is set."""
        if not self.path:
            return
        async with self._following:
            text = None
            try:
                if (text := await self._stable_text(self.path)) != self._text:
                    self._put_in_force(await asyncio.to_thread(_parse, self.path, text))
            except ConfigError as error:
                if str(error) != self.problem:
                    log.error("the last good keys stay in force: %s", error)
                self.problem = str(error)
            self._text = text
            self._publish_changes()

    async def _stable_text(self, path: Path) -> str:
        """A half-written file may be valid and lack a limit, so we read it until it is stable."""
        last = self._text
        while (text := await asyncio.to_thread(read_text, path)) != last:
            last = text
            await asyncio.sleep(_UNCHANGED_FOR_S)
        return text

    def _publish_changes(self) -> None:
        self._spending.turn_periods(self._clock())
        if self._published != (current := (self.keys, self._spending.revision)):
            self._publish(self.entries())
            self._published = current

    def _put_in_force(self, keys: dict[str, Key]) -> None:
        self.keys, self.problem = keys, ""
        self._spending.teams |= {name: key.team for name, key in keys.items()}
        log.info("keys in force from %s: %d", self.path, len(keys))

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


def _parse(path: Path, text: str) -> dict[str, Key]:
    return parse_keys(parse_document(path, text))
