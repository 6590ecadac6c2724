import itertools
from collections import Counter
from types import SimpleNamespace

import pytest

from tsvllm.engine.inside import notes
from tsvllm.engine.inside.queue.fair_share import FairShare
from tsvllm.engine.inside.queue.inputs import Ticket


class Engine:
    """Two places, and requests that each take one step."""

    def __init__(self):
        self.shares, self.waiting, self.ids = FairShare(), [], itertools.count()

    def add(self, key, count, tokens=10, weight=1):
        for _ in range(count):
            name = f"{key} {next(self.ids)}"
            request = SimpleNamespace(request_id=name)
            self.waiting.append(Ticket(request, key, weight, uncached_tokens=tokens))
            self.shares.open(name, key, weight)

    def run(self, steps):
        order = []
        for _ in range(steps):
            for ticket in list(self.shares.in_turn(self.waiting, lambda ticket: True))[:2]:
                self.waiting.remove(ticket)
                order.append(name := ticket.request.request_id)
                self.shares.charge({name: ticket.uncached_tokens})
                self.shares.close(name)
        return order

    def served(self, steps):
        return Counter(name.split()[0] for name in self.run(steps))


def test_a_key_alone_has_every_place_in_its_own_order():
    engine = Engine()
    engine.add("a", 4)
    assert not engine.shares.is_contested
    assert engine.run(2) == ["a 0", "a 1", "a 2", "a 3"]


def test_a_newcomer_goes_next_but_has_saved_up_no_credit():
    engine = Engine()
    engine.add("heavy", 200)
    engine.run(20)
    engine.add("light", 50)
    assert engine.run(1)[0].startswith("light")
    assert engine.served(20) == {"heavy": 20, "light": 20}


@pytest.mark.parametrize("larger", [{"weight": 3}, {"tokens": 10 / 3}])
def test_places_go_by_tokens_and_weight(larger):
    engine = Engine()
    engine.add("a", 200)
    engine.add("b", 200, **larger)
    assert engine.served(40)["b"] == pytest.approx(60, abs=1)


@pytest.mark.parametrize("headers", [None, {"traceparent": "00-1"}])
def test_a_note_leaves_the_trace_headers_as_they_were(headers):
    note = notes.Note("한 key", 2.5, [1, 2])
    assert notes.detach(notes.attach(note, headers)) == (note, headers)
    assert notes.detach(headers) == (None, headers)
