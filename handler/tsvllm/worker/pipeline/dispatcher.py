"""Admits each request, runs it as a task, and sees that it ends."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from cachetools import FIFOCache

from tsvllm import keys
from tsvllm.engine.requests.owner import OWNER, KillsEngines
from tsvllm.errors import RequestError
from tsvllm.guards import Refusal
from tsvllm.protocol import Fatal, Message
from tsvllm.worker.pipeline.call import Call, Handle, fail_if_unfinished
from tsvllm.worker.pipeline.own_routes import OwnRoutes
from tsvllm.worker.pipeline.routes import Route
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica
from tsvllm.worker.torchserve.host import HandlerTimer

COMMENT_EVERY_S = 10
_PROBES = ("/health", "/live")
_REMEMBERED_KILLERS = 1000


class Dispatcher:
    def __init__(
        self,
        replica: Replica,
        handle: Handle,
        timer: HandlerTimer,
        tell_plugin: Callable[[Message], None],
    ) -> None:
        # The open requests by their jobs' ids, oldest first.
        self.in_flight: dict[str, Call] = {}
        # False once the plugin is there, since it checks keys by itself.
        self.checks_keys = bool(replica.key_digests)
        self._replica = replica
        self._limits = replica.config.limits
        self._metrics = replica.metrics
        self._handle = handle
        self._timer = timer
        self._tell_plugin = tell_plugin
        self._own_routes = OwnRoutes(replica, self.in_flight)
        # The digests of the requests that kill engines, for a worker with no plugin to refuse them.
        self._killers: FIFOCache[str, None] = FIFOCache(_REMEMBERED_KILLERS)
        self._metrics.in_flight.set_function(lambda: len(self.in_flight))

    def admit(self, call: Call) -> None:
        try:
            route = self._find_route(call)
            if route.served_by != "worker" and route.body != "none" and self._is_full_for(call):
                limit = f"{self._limits.max_in_flight} requests (limits.max_in_flight)"
                raise Refusal("max_in_flight", f"The model is busy with {limit}.", 429, retry_s=1)
        except Exception as error:
            call.reply.fail(error)
            call.forget()
            return
        if route.served_by != "worker":
            self.in_flight[call.job.id] = call
        call.task = asyncio.ensure_future(self._serve(call))
        call.task.add_done_callback(partial(self._task_ended, call))

    def cancel(self, job_id: str) -> None:
        if (call := self.in_flight.get(job_id)) and not call.reply.ended:
            self._metrics.cancels.inc()
            call.abort(None)

    def revoke(self, job_id: str) -> None:
        if (call := self.in_flight.get(job_id)) and not call.owner.has_tokens:
            call.abort(Refusal("key", "The API key was revoked while this request waited.", 401))

    def _refuse_copies(self, digest: str) -> None:
        for call in self.in_flight.values():
            if call.digest() == digest:
                call.abort(KillsEngines())

    def explain(self, call: Call, error: BaseException) -> RequestError:
        """Turns whatever ended a request into what its client may see."""
        if isinstance(error, Refusal):
            self._metrics.refused(error.reason)
        elif isinstance(error, KillsEngines):
            self._note_killer(call)
        if isinstance(error, RequestError):
            return error
        log.error("request %s failed", call.id, exc_info=error)
        problem = f"Internal error ({type(error).__name__}); see request {call.id} in the log."
        return RequestError(problem, 500)

    def _note_killer(self, call: Call) -> None:
        if (digest := call.digest()) in self._killers:
            self._metrics.refused("kills_engines")
            return
        log.error("request %s kills the engine, and is refused from now on", call.id)
        self._killers[digest] = None
        self._tell_plugin(Fatal(call.job.id))
        asyncio.get_running_loop().call_soon(self._refuse_copies, digest)  # after this reply

    async def _serve(self, call: Call) -> None:
        OWNER.set(call.owner)
        self._replica.read(call)
        if call.route.served_by == "worker":
            return await self._own_routes.serve(call)
        if self._killers and call.digest() in self._killers:
            raise KillsEngines
        await self._handle(call)

    def _is_full_for(self, new: Call) -> bool:
        """Batch requests are counted apart, so that they never cost another request its slot."""
        limit, calls = self._limits.max_in_flight, self.in_flight.values()
        if len(calls) < limit:
            return False
        # A task outlives its reply a little, and its client may be back before it ends.
        batches = [bool(call.owner.batch) for call in calls if not call.reply.ended]
        return batches.count(bool(new.owner.batch)) >= limit

    def _find_route(self, call: Call) -> Route:
        route = call.find_route(self._replica.version)
        if (
            self.checks_keys
            and call.path not in _PROBES
            and not keys.admits(self._replica.key_digests, call.headers)
        ):
            advice = "Send it as 'Authorization: Bearer KEY'."
            raise Refusal("key", f"The API key is missing or wrong. {advice}", 401)
        return route

    def _task_ended(self, call: Call, task: "asyncio.Future[None]") -> None:
        fail_if_unfinished(call.reply, task)
        if self.in_flight.pop(call.job.id, None):
            self._timer.record(call.job.id, (time.monotonic() - call.began) * 1000)
        call.forget()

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
                refusal = Refusal("request_timeout_s", problem, 504)
                refusal.is_unavailable = bool(self._replica.config.remote)  # its server may hang
                call.abort(refusal)
            if not self._replica.is_anyone_waiting():
                flowing_at = now
                continue
            for call in self.in_flight.values():
                if now - max(flowing_at, call.commented_at) >= COMMENT_EVERY_S:
                    call.commented_at = now
                    if call.wants_stream:
                        call.reply.keep_alive()
