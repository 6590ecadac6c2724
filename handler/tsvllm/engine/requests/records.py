"""The open requests, the tokens made for each so far, and which of them may go to the engine.

A request may be what killed the engine. One that was open at two deaths, and got no further in
between, is a suspect. Suspects are tried one at a time, so a third death names the culprit.

If that suspect was resumed, the fault may be ours. So it is tried once more, from its start. If it
then gets past the same point, it was resuming that crashed the engine, and no request is blamed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tsvllm.engine.features import Features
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
    # With this many tokens it is past the point of the last death.
    clear_at: float = math.inf
    is_resumed: bool = False  # its present engine was given its tokens
    died_resumed_on_trial: bool = False
    # While it runs again from its start: how many tokens it has made, and whether they differ from
    # those that the client has had.
    repeated: int | None = None
    differs: bool = False

    @property
    def is_past_last_death(self) -> bool:
        return (len(self.tokens) if self.repeated is None else self.repeated) >= self.clear_at


class Records:
    def __init__(self, features: Features) -> None:
        self.sent: dict[str, Record] = {}
        self.unsent: dict[str, Record] = {}
        # Those that have tokens, and yet run from their start.
        self.reruns: dict[str, Record] = {}
        self._features = features
        self._suspects: dict[str, Record] = {}
        self._on_trial: Record | None = None

    def __len__(self) -> int:
        return len(self.sent) + len(self.unsent) + len(self._suspects)

    @property
    def holds_any(self) -> bool:
        return bool(self.unsent or self._suspects)

    def all(self) -> list[Record]:
        return [*self.sent.values(), *self._suspects.values(), *self.unsent.values()]

    def add(self, request: Any, owner: Owner) -> None:
        self.unsent[request.request_id] = Record(request, owner)

    def _hold(self, record: Record) -> None:
        held = self._suspects if record.deaths_in_a_row >= SUSPECT_AT else self.unsent
        held[record.request.request_id] = record

    def take_next(self, with_suspects: bool = True) -> Record | None:
        """The next request to send, which counts as sent from here on."""
        if with_suspects and self._suspects and not self._on_trial:
            record = self._on_trial = self._suspects.pop(next(iter(self._suspects)))
        elif self.unsent and not self._on_trial:
            record = self.unsent.pop(next(iter(self.unsent)))
        else:
            return None
        self.sent[record.request.request_id] = record
        if record.tokens:
            record.is_resumed = self._features.is_on("resume") and not record.died_resumed_on_trial
            record.repeated, record.differs = None if record.is_resumed else 0, False
            if not record.is_resumed:
                self.reruns[record.request.request_id] = record
        return record

    def drop_repeats(self, outputs: Iterable[Any]) -> tuple[list[Any], list[Record]]:
        """The outputs that no client has had yet, and the reruns that have gone another way."""
        new, lost = [], []
        for output in outputs:
            if (record := self.reruns.get(output.request_id)) is None:
                new.append(output)
                continue
            start, has_ended = record.repeated or 0, output.finish_reason is not None
            record.repeated = start + len(output.new_token_ids)
            is_same = record.tokens[start : record.repeated] == output.new_token_ids
            record.differs = record.differs or has_ended or not is_same
            if not record.differs and record.repeated == len(record.tokens):
                record.repeated = None
                del self.reruns[output.request_id]
            # A suspect keeps running until it is cleared or blamed, even if its tokens differ and
            # so cannot go to its client.
            is_undecided = record is self._on_trial and not record.is_past_last_death
            if record.differs and (has_ended or not is_undecided):
                lost.append(record)
        return new, lost

    def note(self, outputs: Iterable[Any]) -> None:
        """Takes in one step of the engine. This runs for every token, so it does little."""
        sent, trial = self.sent, self._on_trial
        for output in outputs:
            if (record := sent.get(output.request_id)) is None:
                continue
            record.tokens += output.new_token_ids
            if output.finish_reason is not None:
                del sent[output.request_id]
        if trial and (trial.is_past_last_death or trial.request.request_id not in sent):
            self._acquit(trial)

    def _acquit(self, trial: Record) -> None:
        trial.deaths_in_a_row, self._on_trial = 0, None
        if trial.died_resumed_on_trial:
            self._stop_resuming("a request crashed the engine when resumed, and not from its start")

    def _stop_resuming(self, evidence: str) -> None:
        """Turns resumption off. It caused the deaths so far, so no request stays a suspect."""
        self._features.turn_off("resume", evidence)
        self.unsent, self._suspects = self._suspects | self.unsent, {}
        for record in self.all():
            record.deaths, record.deaths_in_a_row = min(record.deaths, MOST_DEATHS - SUSPECT_AT), 0

    def remove(self, request_id: str) -> bool:
        """True if the engine has the request."""
        self.reruns.pop(request_id, None)
        if (record := self.sent.pop(request_id, None)) is None:
            self.unsent.pop(request_id, None)
            self._suspects.pop(request_id, None)
            return False
        if record is self._on_trial:
            self._on_trial = None
        return True

    def take_back(self) -> list[Record]:
        """Queues every sent request again, ahead of the unsent ones, and returns those requests."""
        sent, later = list(self.sent.values()), (self._suspects | self.unsent).values()
        self.sent, self.unsent, self._suspects, self.reruns, self._on_trial = {}, {}, {}, {}, None
        for record in (*sent, *later):
            self._hold(record)
        return sent

    def engine_died(self) -> list[Record]:
        """Queues every sent request for the next engine, and returns those that killed this one."""
        culprits, trial = [], self._on_trial
        for record in self.sent.values():
            got_further = record.is_past_last_death
            record.deaths += 1
            record.deaths_in_a_row = 1 if got_further else record.deaths_in_a_row + 1
            record.clear_at = len(record.tokens) + PROGRESS_TOKENS
            if record is trial and record.is_resumed:
                record.died_resumed_on_trial = True
            elif record is trial or (record.deaths >= MOST_DEATHS and not record.is_resumed):
                culprits.append(record)
        if any(each.is_resumed and each.deaths >= MOST_DEATHS for each in self.take_back()):
            self._stop_resuming(f"{MOST_DEATHS - 1} engines died with the same resumed request")
        return culprits
