"""What is noted of a request when it ends: its usage, its metrics, and where its time went."""

import time
from collections import deque
from collections.abc import Iterable

from tsvllm.engine.requests.meter import Meter
from tsvllm.engine.requests.owner import Owner
from tsvllm.protocol import Finished, FinishedRequest, Header, Usage
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica

_MOST_FINISHED = 1000
_LOGGED = ("prompt", "cached", "output", "model_wait_ms", "queue_ms", "prompt_ms", "output_ms")


class Accounts:
    def __init__(self, replica: Replica, meter: Meter) -> None:
        self._replica = replica
        self._meter = meter
        self._model = replica.config.served_names[0]
        self._ended: list[tuple[Call, float]] = []
        self._finished: deque[FinishedRequest] = deque(maxlen=_MOST_FINISHED)

    def reply_ended(self, call: Call) -> None:
        """This may run inside vLLM's loop over a step's tokens, so the work waits for `settle`."""
        self._ended.append((call, time.monotonic()))

    def settle(self) -> Usage | None:
        """Runs before each write to the plugin, so that a key is charged before its reply ends."""
        if self._ended:
            ended, self._ended = self._ended, []
            for call, at in ended:
                self._close(call, at)
        return self._meter.take_usage()

    def charge_open(self, calls: Iterable[Call]) -> None:
        """Charges the open requests for their tokens so far.

        One whose reply has not begun is left out, since it may yet move to another replica, which
        would charge for it again.
        """
        may_move = self._replica.config.workers > 1
        self._meter.charge_open(
            but={call.owner for call in calls if may_move and not call.reply.has_begun}
        )

    def take_finished(self) -> Finished | None:
        requests = list(self._finished)
        self._finished.clear()
        return Finished(requests) if requests else None

    def _close(self, call: Call, ended_at: float) -> None:
        owner, route, status = call.owner, call.route, call.reply.status
        if status < 400 and (call.is_describe or route.served_by == "worker"):
            return
        self._meter.charge(owner)
        request = self._describe(call, ended_at)
        self._replica.metrics.finished(request.route, status)
        if self._replica.config.access_log:
            log.info("access %s", self._access_line(request, call))
        if route.needs_engine and call.method != "GET":
            self._finished.append(request)
            if (status < 400 or owner.sequences) and not owner.batch:
                self._meter.count_request(owner)

    def _describe(self, call: Call, ended_at: float) -> FinishedRequest:
        owner, elsewhere_s = call.owner, float(call.headers.get(Header.HELD_S, 0))
        total_s = ended_at - call.began + elsewhere_s
        wait_s = elsewhere_s + owner.held_s + owner.paused_in_queue_s + owner.paused_in_output_s
        wall_clock = time.time() - time.monotonic()
        queue_s, output_s = _queue_and_output_s(owner, ended_at, wall_clock)
        return FinishedRequest(
            id=call.id[:200],
            at=wall_clock + ended_at - total_s,
            key=owner.key,
            model=self._model,
            route=call.route.name,
            status=call.reply.status,
            prompt=owner.prompt_tokens,
            cached=owner.cached_tokens,
            output=owner.output_tokens,
            total_ms=_ms(total_s),
            model_wait_ms=_ms(min(wait_s, total_s)),
            queue_ms=_ms(queue_s),
            prompt_ms=_ms(total_s - wait_s - queue_s - output_s),
            output_ms=_ms(output_s),
        )

    def _access_line(self, request: FinishedRequest, call: Call) -> str:
        client = call.client[0] if call.client else "-"
        return (
            f"id={request.id} status={request.status} model={self._replica.name} "
            f"route={request.route} ms={request.total_ms} client={client} key={request.key or '-'} "
        ) + " ".join(f"{name}={getattr(request, name)}" for name in _LOGGED)


def _queue_and_output_s(owner: Owner, ended_at: float, wall_clock: float) -> tuple[float, float]:
    """How long its first sequence waited in the engine's queue, and how long it took to decode."""
    if not owner.sequences:
        return 0, 0
    first = owner.sequences[0]
    if first.is_prefilling:
        return ended_at - owner.sent_at - owner.paused_in_queue_s, 0
    first_token_at, prefill_s = owner.sent_at, 0
    if stats := first.stats:  # there are none with --disable-log-stats
        first_token_at = stats.arrival_time + stats.first_token_latency - wall_clock
        # These two are by the engine's clock, which may be another machine's.
        prefill_s = stats.first_token_ts - (stats.scheduled_ts or stats.first_token_ts)
    queue_s = first_token_at - owner.sent_at - owner.paused_in_queue_s - prefill_s
    return max(queue_s, 0), max(ended_at - first_token_at - owner.paused_in_output_s, 0)


def _ms(seconds: float) -> float:
    return int(seconds * 10_000) / 10 if seconds > 0 else 0.0
