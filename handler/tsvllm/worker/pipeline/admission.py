"""Admits each job, runs it as a task, and sees that it ends."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from tsvllm import keys
from tsvllm.engine.requests.owner import OWNER, KillsEngines
from tsvllm.errors import RequestError
from tsvllm.guards import Refusal
from tsvllm.protocol import State
from tsvllm.worker.pipeline.backend import Backend
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.own_routes import serve_own_route
from tsvllm.worker.pipeline.routes import Route
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica
from tsvllm.worker.torchserve.host import HandlerTimer

Handle = Callable[[Call], Awaitable[None]]

COMMENT_EVERY_S = 10
_PROBES = ("/health", "/live")
_REMEMBERED_KILLERS = 1000


class Admission:
    def __init__(
        self, replica: Replica, backend: Backend, handle: Handle, timer: HandlerTimer
    ) -> None:
        # Requests that hold a slot, oldest first.
        self.in_flight: dict[str, Call] = {}
        # The plugin checks keys by itself, and empties this.
        self.key_digests = replica.key_digests
        self._replica = replica
        self._limits = replica.config.limits
        self._metrics = replica.metrics
        self._backend = backend
        self._handle = handle
        self._timer = timer
        self._killers: dict[bytes, None] = {}
        self._metrics.in_flight.set_function(lambda: len(self.in_flight))

    def admit(self, call: Call) -> None:
        call.reply.explain = partial(self._explain, call)
        try:
            route = self._find_route(call)
            if route.served_by != "worker" and route.body != "none" and self._is_full():
                limit = f"{self._limits.max_in_flight} requests (limits.max_in_flight)"
                raise Refusal("max_in_flight", f"The model is busy with {limit}.", 429, retry_s=1)
        except Exception as error:
            call.reply.fail(error)
            self._finish(call)
            return
        if route.served_by != "worker":
            self.in_flight[call.job.id] = call
        call.task = asyncio.ensure_future(self._serve(call, route))
        call.task.add_done_callback(partial(self._task_ended, call))

    def cancel(self, job_id: str, client_left: bool) -> None:
        if (call := self.in_flight.get(job_id)) and not call.reply.ended:
            self._metrics.cancels.inc(client_left)
            call.abort(None)

    async def _serve(self, call: Call, route: Route) -> None:
        OWNER.set(call.owner)
        self._backend.read(call)
        if route.served_by == "worker":
            return await serve_own_route(self._replica, call)
        if self._killers and call.digest() in self._killers:
            raise KillsEngines
        await self._handle(call)

    def _is_full(self) -> bool:
        """A task outlives its reply a little, and its client may be back before it ends."""
        limit, calls = self._limits.max_in_flight, self.in_flight.values()
        return len(calls) >= limit and sum(not call.reply.ended for call in calls) >= limit

    def _find_route(self, call: Call) -> Route:
        route = call.find_route(self._replica.version)
        if (
            self.key_digests
            and call.path not in _PROBES
            and not keys.admits(self.key_digests, call.headers)
        ):
            advice = "Send it as 'Authorization: Bearer KEY'."
            raise Refusal("key", f"The API key is missing or wrong. {advice}", 401)
        return route

    def _task_ended(self, call: Call, task: "asyncio.Future[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if not call.reply.ended:
            call.reply.fail(error or RuntimeError("the request ended with no reply"))
        call.task = None
        # A request that moved away may be back under its id before its first task has ended.
        if self.in_flight.get(call.job.id) is call:
            del self.in_flight[call.job.id]
            self._timer.record(call.job.id, (time.monotonic() - call.began) * 1000)
        if call.route and (call.route.served_by != "worker" or call.reply.status >= 400):
            self._finish(call)
        call.forget()

    def _explain(self, call: Call, error: BaseException) -> RequestError:
        if isinstance(error, Refusal):
            self._metrics.refused(error.reason)
        elif isinstance(error, KillsEngines):
            self._remember_killer(call, error)
        if isinstance(error, RequestError):
            return error
        log.error("request %s failed", call.id, exc_info=error)
        problem = f"Internal error ({type(error).__name__}); see request {call.id} in the log."
        return RequestError(problem, 500)

    def _remember_killer(self, call: Call, error: KillsEngines) -> None:
        if (digest := call.digest()) in self._killers:
            self._metrics.refused("kills_engines")
            return
        log.error("request %s kills the engine, and is refused from now on", call.id)
        self._killers[digest] = None
        if len(self._killers) > _REMEMBERED_KILLERS:
            del self._killers[next(iter(self._killers))]
        for other in self.in_flight.values():
            if other is not call and other.digest() == digest:
                other.abort(error)

    def _finish(self, call: Call) -> None:
        route = call.route.name if call.route else "unknown"
        self._metrics.finished(route, call.reply.status)
        if not self._replica.config.access_log:
            return
        if call.reply.status >= 400:
            self._replica.service.records.charge_open()  # the engine may not have let go yet
        owner = call.owner
        fields = {
            "id": call.id,
            "status": call.reply.status,
            "model": self._replica.name,
            "route": route,
            "ms": f"{(time.monotonic() - call.began) * 1000:.1f}",
            "client": call.client[0] if call.client else "-",
            "key": owner.key or "-",
            "prompt": owner.prompt_tokens,
            "cached": owner.cached_tokens,
            "output": owner.output_tokens,
        }
        log.info("access %s", " ".join(f"{name}={value}" for name, value in fields.items()))

    async def watch_clocks(self) -> None:
        """Ends the requests that take too long, and keeps waiting streams alive."""
        limit, flowing_at = self._limits.request_timeout_s, time.monotonic()
        while True:
            await asyncio.sleep(min(0.25, limit / 4))
            now = time.monotonic()
            for call in self.in_flight.values():
                if now - call.began < limit:
                    break
                problem = f"The request took over {limit:g} s (limits.request_timeout_s)."
                call.abort(Refusal("request_timeout_s", problem, 504))
            if not self._is_anyone_waiting():
                flowing_at = now
                continue
            for call in self.in_flight.values():
                if now - max(flowing_at, call.commented_at) >= COMMENT_EVERY_S:
                    call.commented_at = now
                    if call.wants_stream:
                        call.reply.keep_alive()

    def _is_anyone_waiting(self) -> bool:
        supervisor = self._replica.supervisor
        is_silent = supervisor.engine is not None and supervisor.engine.is_silent
        is_held = self._replica.service.records.holds_any
        return supervisor.state is not State.READY or is_silent or is_held
