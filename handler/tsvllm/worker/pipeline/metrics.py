"""Our Prometheus series. They share vLLM's registry, so one scrape has both."""

from collections.abc import Callable
from functools import cache, partial

from prometheus_client import Counter, Gauge

from tsvllm.engine.inside.figures import Figures

_MODEL = "model_name"
_REQUESTS = Counter("tsvllm_requests", "Finished requests.", [_MODEL, "route", "status"])
_REFUSALS = Counter("tsvllm_refusals", "Requests ended by a limit or a key.", [_MODEL, "reason"])
_CANCELS = Counter("tsvllm_cancels", "Requests whose client left.", [_MODEL])
_REBUILDS = Counter("tsvllm_engine_rebuilds", "Engines built to replace a dead one.", [_MODEL])
_HELD = Counter("tsvllm_held", "New requests that had to wait for an engine.", [_MODEL])
_IN_FLIGHT = Gauge("tsvllm_in_flight", "Requests that count against max_in_flight.", [_MODEL])
_HIT_RATE = Gauge("tsvllm_cache_hit_rate", "The part of recent prompts that was cached.", [_MODEL])
_PER_STEP = Gauge("tsvllm_tokens_per_step", "What a recent step added to each reply.", [_MODEL])
_CONVERSATIONS = Gauge(
    "tsvllm_conversations", "Conversations in the cache, or held for others.", [_MODEL, "state"]
)


class Metrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self.cancels = _CANCELS.labels(model)
        self.rebuilds = _REBUILDS.labels(model)
        self.held = _HELD.labels(model)
        self.in_flight = _IN_FLIGHT.labels(model)
        self._requests = cache(partial(_REQUESTS.labels, model))
        _REFUSALS.labels(model, "max_in_flight")

    def follow(self, figures: Callable[[], Figures]) -> None:
        resident, waiting = (_CONVERSATIONS.labels(self._model, x) for x in ("resident", "waiting"))
        resident.set_function(lambda: figures().conversations_resident)
        waiting.set_function(lambda: figures().conversations_waiting)
        _HIT_RATE.labels(self._model).set_function(lambda: figures().cache_hit_rate or 0)
        _PER_STEP.labels(self._model).set_function(lambda: figures().tokens_per_step or 1)

    def finished(self, route: str, status: int) -> None:
        self._requests(route, status).inc()

    def refused(self, reason: str) -> None:
        _REFUSALS.labels(self._model, reason).inc()
