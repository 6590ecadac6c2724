"""Clients of a `modelless.Engine`. Each is a generator: it yields a `Turn`, or seconds to pause."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, field

from tsvllm.engine.inside.notes import Note
from tsvllm.measure.load.stats import percentile

_WORDS = itertools.count(1000)


def words(count):
    """Tokens that no other prompt has."""
    return [next(_WORDS)] * count


@dataclass
class Turn:
    prompt: list
    reply_tokens: int
    note: Note
    sent: float = 0
    arrivals: list = field(default_factory=list)
    cached: int = 0

    @property
    def ttft(self):
        return self.arrivals[0] - self.sent

    @property
    def tpot(self):
        return (self.arrivals[-1] - self.arrivals[0]) / (len(self.arrivals) - 1)


def run(engine, clients, seconds):
    """The turns that were answered in that time."""
    order, end = itertools.count(), engine.now + seconds
    due = [(engine.now, next(order), client) for client in clients]
    sent, answered = {}, []
    while engine.now < end and (due or sent):
        if not engine.has_work:
            engine.now = max(engine.now, due[0][0])
        while due and due[0][0] <= engine.now:
            at, number, client = heapq.heappop(due)
            if isinstance(action := next(client, None), Turn):
                action.sent, sent[str(number)] = at, (action, client)
                engine.add(str(number), action.prompt, action.note, max_tokens=action.reply_tokens)
            elif action is not None:
                heapq.heappush(due, (at + action, next(order), client))
        for output in engine.step():
            turn, client = sent[output.request_id]
            turn.arrivals.append(engine.now)
            if output.prefill_stats:
                turn.cached = output.prefill_stats.num_cached_tokens
            if output.finished:
                answered.append(sent.pop(output.request_id)[0])
                heapq.heappush(due, (engine.now + 0.002, next(order), client))
    for name in sent:
        engine.abort(name)
    while engine.has_work:
        engine.step()
    return answered


def _tasks(tokens, reply_tokens, pause_s, seed):
    """Each is about ten turns of (pause, new tokens, reply tokens). Every figure varies widely."""
    rng = random.Random(seed)

    def about(mean, largest_to_smallest):
        smallest = mean * math.log(largest_to_smallest) / (largest_to_smallest - 1)
        return smallest * largest_to_smallest ** rng.random()

    def turn(new_tokens, pause_s):
        return pause_s, math.ceil(new_tokens), math.ceil(about(reply_tokens, 10))

    while True:
        later = [turn(about(50, 20), about(pause_s, 100)) for _ in range(round(about(10, 5)) - 1)]
        yield [turn(about(tokens, 5), 0), *later]


def agents(count, tokens, pause_s, note, reply_tokens=48, shared=(), task_times=None, seed=0):
    """Each works through one short task after another."""
    tasks = _tasks(tokens, reply_tokens, pause_s, seed)

    def agent():
        for task in tasks:
            prompt, turns = list(shared), []
            for pause, new_tokens, reply in task:
                yield pause
                turns.append(Turn(prompt + words(new_tokens), reply, note))
                yield turns[-1]
                prompt = turns[-1].prompt + words(reply)
            if task_times is not None:
                task_times.append(turns[-1].arrivals[-1] - turns[0].sent)

    return [agent() for _ in range(count)]


def one_offs(count, tokens, reply_tokens, note, pause_s=0):
    def client(rng):
        while True:
            yield rng.uniform(0, 2 * pause_s)
            yield Turn(words(tokens), reply_tokens, note)

    return [client(random.Random(number)) for number in range(count)]


def of(note, turns):
    return [turn for turn in turns if turn.note is note]


def cached_part(turns):
    return sum(turn.cached for turn in turns) / sum(len(turn.prompt) for turn in turns)


def p95(values):
    return percentile(sorted(values), 95)
