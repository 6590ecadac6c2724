"""What is noted of a request when it ends: its usage, its metrics and its row."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress

from tsvllm.engine.requests.meter import Meter
from tsvllm.engine.requests.owner import Owner
from tsvllm.errors import message_in
from tsvllm.guards import Refusal
from tsvllm.protocol import CLIENT_LEFT, Header, Row, Usage
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.quotes import without_quotes
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica

_FORM_BYTES = 20_000
_LOGGED = ("prompt", "cached", "output", "model_wait_ms", "queue_ms", "prompt_ms", "output_ms")


class Accounts:
    def __init__(self, replica: Replica, meter: Meter) -> None:
        self._replica = replica
        self._meter = meter
        self._model = replica.config.served_names[0]
        self._ended: list[tuple[Call, float]] = []

    def reply_ended(self, call: Call) -> None:
        """This may run inside vLLM's loop over a step's tokens, so the work waits for `settle`."""
        self._ended.append((call, time.monotonic()))

    def settle(self) -> tuple[Usage | None, list[Row]]:
        """Runs before each write to the plugin, so that a key is charged before its reply ends."""
        ended, self._ended = self._ended, []
        rows = [row for call, at in ended if (row := self._close(call, at))]
        return self._meter.take_usage(), rows

    def charge_open(self, calls: Iterable[Call]) -> None:
        """Charges the open requests for their tokens so far.

        One whose reply has not begun is left out, since it may yet move to another replica, which
        would charge for it again.
        """
        may_move = self._replica.config.workers > 1
        self._meter.charge_open(
            but={call.owner for call in calls if may_move and not call.reply.has_begun}
        )

    def _close(self, call: Call, ended_at: float) -> Row | None:
        owner, route = call.owner, call.route
        if not call.reply.error and (call.is_describe or route.served_by == "worker"):
            return None
        self._meter.charge(owner)
        row = self._describe(call, ended_at)
        self._replica.metrics.finished(row.route, row.status)
        if self._replica.config.access_log:
            log.info("access %s", self._access_line(row, call))
        is_work = route.needs_engine and call.method != "GET" and not owner.batch
        if is_work and (row.status < 400 or owner.sequences or owner.has_tokens):
            self._meter.count_request(owner)
        return row if _has_row(call) else None

    def _describe(self, call: Call, ended_at: float) -> Row:
        status = call.reply.error.status if call.reply.error else call.reply.status
        # A 404 may be for a name that no model has.
        asked = call.payload.get("model") if isinstance(call.payload, dict) else None
        model = asked[:200] if status == 404 and isinstance(asked, str) else self._model
        owner, elsewhere_s = call.owner, float(call.headers.get(Header.HELD_S, 0))
        total_s = ended_at - call.began + elsewhere_s
        wait_s = elsewhere_s + owner.held_s + owner.paused_in_queue_s + owner.paused_in_output_s
        wall_clock = time.time() - time.monotonic()
        queue_s, output_s = _queue_and_output_s(owner, ended_at, wall_clock)
        return Row(
            job=call.job.id,
            id=call.id[:200],
            time=round(wall_clock + ended_at - total_s, 3),
            key=owner.key,
            model=model.encode(errors="replace").decode(),
            route=call.route.name,
            status=status,
            error=_message(call).encode(errors="replace").decode() if status >= 400 else None,
            prompt=owner.prompt_tokens,
            cached=owner.cached_tokens,
            output=owner.output_tokens,
            total_ms=_ms(total_s),
            model_wait_ms=_ms(min(wait_s, total_s)),
            queue_ms=_ms(queue_s),
            prompt_ms=_ms(total_s - wait_s - queue_s - output_s),
            output_ms=_ms(output_s),
        )

    def _access_line(self, request: Row, call: Call) -> str:
        client = call.client[0] if call.client else "-"
        return (
            f"id={request.id} status={request.status} model={self._replica.name} "
            f"route={request.route} ms={request.total_ms} client={client} key={request.key or '-'} "
        ) + " ".join(f"{name}={getattr(request, name)}" for name in _LOGGED)


def _has_row(call: Call) -> bool:
    """Polling would bury the other rows. A batch request that was taken back is sent again."""
    if call.is_from_plugin and Header.ID not in call.headers:
        return False  # the controller's own
    is_probe = call.route.served_by == "worker" or call.path.endswith("/ready")
    if call.method == "GET" and (is_probe or "x-tsvllm-page" in call.headers):
        return False
    return not (call.owner.batch and call.reply.status == CLIENT_LEFT)


def _message(call: Call) -> str:
    """What the client was told, less whatever that quotes of its request, its key or the reply."""
    error = call.reply.error
    if error is None:
        return "The connection closed before the reply was complete."
    if isinstance(error, Refusal):  # our limits quote nothing
        return str(error)
    sent = [call.payload, *(_read(each.value, call) for each in call.job.parameters)]
    keys = [call.headers.get(name, "").split()[-1:] for name in ("authorization", "x-api-key")]
    replies = [each.detokenizer.output_text for each in call.owner.sequences if each.detokenizer]
    return without_quotes(
        message_in(str(error)), sent, keys, replies, "".join(call.owner.remote_text)
    )


def _read(body: bytes, call: Call) -> object:
    """The body before hooks and vLLM changed it. A form has its text on either side of its file."""
    with suppress(ValueError, RecursionError):
        if call.payload is not None:  # so the body is within the limits on JSON
            return json.loads(body)
    return [end.decode(errors="ignore") for end in (body[:_FORM_BYTES], body[-_FORM_BYTES:])]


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
    output_s = ended_at - first_token_at - owner.paused_in_output_s if owner.output_tokens else 0
    return max(queue_s, 0), max(output_s, 0)


def _ms(seconds: float) -> float:
    return int(seconds * 10_000) / 10 if seconds > 0 else 0.0
