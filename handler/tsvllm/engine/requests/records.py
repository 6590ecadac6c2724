"""The open requests, the tokens made for each so far, and which of them may go to the engine.

A request may be what killed the engine. One that was open at two deaths, and got no further in
between, is a suspect. Suspects are tried one at a time, so a third death names the culprit.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tsvllm.engine.requests.owner import Owner

SUSPECT_AT = 2
# An engine may have made a few tokens that died with it, so fewer than this prove nothing.
PROGRESS_TOKENS = 8
# For a request that kills each engine only after it has made progress on it.
MOST_DEATHS = 10


@dataclass(eq=False, slots=True)
class Record:
    request: Any  # vLLM's EngineCoreRequest
    owner: Owner
    tokens: list[int] = field(default_factory=list)
    deaths: int = 0
    deaths_in_a_row: int = 0
    # With this many tokens it is past the point of the last death. On another replica it began
    # afresh, so there the point is not known.
    clear_at: float = math.inf


class Records:
    def __init__(self) -> None:
        self.sent: dict[str, Record] = {}
        self.unsent: dict[str, Record] = {}
        self._suspects: dict[str, Record] = {}
        self._on_trial: Record | None = None

    def __len__(self) -> int:
        return len(self.sent) + len(self.unsent) + len(self._suspects)

    @property
    def holds_any(self) -> bool:
        return bool(self.unsent or self._suspects)

    def add(self, request: Any, owner: Owner) -> None:
        deaths = owner.deaths_elsewhere
        self._hold(Record(request, owner, deaths=deaths, deaths_in_a_row=deaths))

    def _hold(self, record: Record) -> None:
        held = self._suspects if record.deaths_in_a_row >= SUSPECT_AT else self.unsent
        held[record.request.request_id] = record

    def take_next(self) -> Record | None:
        """The next request to send, which counts as sent from here on."""
        if (trial := self._on_trial) and len(trial.tokens) >= trial.clear_at:
            trial.deaths_in_a_row, self._on_trial = 0, None
        if self._suspects and not self._on_trial:
            record = self._on_trial = self._suspects.pop(next(iter(self._suspects)))
        # A trial that lasts to the end of a reply is too long for the others to wait.
        elif self.unsent and not (self._on_trial and self._on_trial.clear_at < math.inf):
            record = self.unsent.pop(next(iter(self.unsent)))
        else:
            return None
        self.sent[record.request.request_id] = record
        return record

    def note(self, outputs: Iterable[Any]) -> None:
        """Takes in one step of the engine. This runs for every token, so it does little."""
        sent = self.sent
        for output in outputs:
            if (record := sent.get(output.request_id)) is None:
                continue
            record.tokens += output.new_token_ids
            if output.finish_reason is not None:
                self.remove(output.request_id)

    def remove(self, request_id: str) -> bool:
        """True if the engine has the request."""
        if (record := self.sent.pop(request_id, None)) is None:
            self.unsent.pop(request_id, None)
            self._suspects.pop(request_id, None)
            return False
        if record is self._on_trial:
            self._on_trial = None
        return True

    def all(self) -> list[Record]:
        return [*self.sent.values(), *self._suspects.values(), *self.unsent.values()]

    def engine_died(self) -> list[Record]:
        """Holds all that were sent for the next engine, and returns those that are to blame."""
        trial, self._on_trial = self._on_trial, None
        sent, self.sent = self.sent, {}
        later, self.unsent = self.unsent, {}
        culprits = []
        for record in sent.values():
            got_further = len(record.tokens) >= record.clear_at
            record.deaths += 1
            record.deaths_in_a_row = 1 if got_further else record.deaths_in_a_row + 1
            record.clear_at = len(record.tokens) + PROGRESS_TOKENS
            if (record is trial and not got_further) or record.deaths >= MOST_DEATHS:
                culprits.append(record)
            self._hold(record)
        self.unsent |= later
        return culprits
