"""The worker's main loop: admits each job, runs it as a task, and sees that it ends."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from tsvllm import __version__, keys
from tsvllm.engine.releases import installed_vllm
from tsvllm.errors import RequestError
from tsvllm.guards import Refusal
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.dispatch import Dispatcher, Model, engine_died
from tsvllm.worker.pipeline.reply import JSON, dumps
from tsvllm.worker.pipeline.routes import Route
from tsvllm.worker.process.setup import log
from tsvllm.worker.supervisor import Supervisor
from tsvllm.worker.torchserve import host, wire
from tsvllm.worker.torchserve.connection import FrontEnd

_NO_PLUGIN = (
    "tsvllm's front-end plugin is not loaded. Without it there are no root routes, a client that "
    "leaves is not cancelled, and a dead worker is not restarted. See `tsvllm flags`."
)
_PROBES = ("/health", "/live")


class Server:
    def __init__(
        self, model: Model, supervisor: Supervisor, key_digests: list[str], timer: host.HandlerTimer
    ) -> None:
        self._model = model
        self._limits = model.config.limits
        self._supervisor = supervisor
        self._key_digests = key_digests
        self._timer = timer
        self._has_plugin = False
        self._dispatcher: Dispatcher | None = None
        # Requests that hold a slot, oldest first.
        self._in_flight: dict[str, Call] = {}
        model.metrics.in_flight.set_function(lambda: len(self._in_flight))
        self._follow_engine()

    async def run(
        self, connection: socket.socket, handle: Callable[[Call], Awaitable[None]]
    ) -> None:
        """Serves until the front end closes the socket."""
        loop = asyncio.get_running_loop()
        self._handle = handle
        self._front_end = FrontEnd(self._on_job)
        await loop.connect_accepted_socket(lambda: self._front_end, connection)
        loop.call_later(2, lambda: None if self._has_plugin else log.warning(_NO_PLUGIN))
        chores = asyncio.gather(self._supervisor.watch(self._engine_changed), self._time_out())
        # A chore ends only by a fault of ours, and then a new worker is the best remedy.
        waits: list[asyncio.Future[Any]] = [self._front_end.closed, chores]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if error := done.pop().result():
            log.warning("the front end's socket failed: %s", error)

    def _on_job(self, job: wire.Job) -> None:
        control = job.headers.get(":control")
        if control == "cancel":
            if (call := self._in_flight.get(job.id)) and not call.reply.ended:
                self._model.metrics.cancels.inc()
                call.abort(None)
        elif control == "hello":
            self._has_plugin = True
            self._timer.keeps_only_latest = job.headers[":metrics-mode"] == "prometheus"
        else:
            self._admit(Call(job, self._front_end.send))

    def _admit(self, call: Call) -> None:
        try:
            if call.is_describe:
                call.reply.whole(200, JSON, dumps(self._describe()))
                return
            route = self._find_route(call)
            if route.served_by == "worker":
                self._serve_here(call, route)
                return
            self._require_ready()
            if route.body != "none" and self._is_full():
                limit = f"{self._limits.max_in_flight} requests (limits.max_in_flight)"
                raise Refusal("max_in_flight", f"The model is busy with {limit}.", 429, retry_s=1)
        except Exception as error:
            self._fail(call, error)
            self._finish(call)
            return
        self._in_flight[call.job.id] = call
        call.task = asyncio.ensure_future(self._handle(call))
        call.task.add_done_callback(partial(self._task_ended, call))

    def _is_full(self) -> bool:
        """A task outlives its reply a little, and its client may be back before it ends."""
        limit, calls = self._limits.max_in_flight, self._in_flight.values()
        return len(calls) >= limit and sum(not call.reply.ended for call in calls) >= limit

    def _find_route(self, call: Call) -> Route:
        try:
            return call.find_route(self._model.version)
        finally:
            # The plugin has checked the key already. Without it, even a 404 needs one.
            unchecked = self._key_digests and not self._has_plugin and call.path not in _PROBES
            if unchecked and not keys.admits(self._key_digests, call.headers):
                advice = "Send it as 'Authorization: Bearer KEY'."
                raise Refusal("key", f"The API key is missing or wrong. {advice}", 401)

    def _require_ready(self) -> Dispatcher:
        service = self._supervisor.service
        if self._dispatcher is None or service is None or service.engine.errored:
            state = "gave up" if self._supervisor.state == "gave_up" else "is being rebuilt"
            raise Refusal("not_ready", f"The engine of {self._model.name} {state}.", 503, retry_s=5)
        return self._dispatcher

    def _serve_here(self, call: Call, route: Route) -> None:
        if route.name == "/health":
            self._require_ready()
        content_type, body = self._model.metrics.page() if route.name == "/metrics" else ("", b"")
        call.reply.whole(200, content_type, body)

    async def serve(self, call: Call) -> None:
        assert call.route is not None
        await self._require_ready().serve(call, call.route)

    def _task_ended(self, call: Call, task: "asyncio.Future[None]") -> None:
        del self._in_flight[call.job.id]
        error = None if task.cancelled() else task.exception()
        if error or not call.reply.ended:
            self._fail(call, error or RuntimeError("the request ended with no reply"))
        call.task = None
        self._timer.record(call.job.id, (time.monotonic() - call.began) * 1000)
        self._finish(call)

    def _fail(self, call: Call, error: BaseException) -> None:
        if isinstance(error, Refusal):
            self._model.metrics.refused(error.reason)
        if isinstance(error, RequestError):
            call.reply.fail(error)
        elif vetoed := call.reply.veto():
            call.reply.fail(vetoed)
        else:
            log.error("request %s failed", call.id, exc_info=error)
            problem = f"Internal error ({type(error).__name__}); see request {call.id} in the log."
            call.reply.fail(RequestError(problem, 500))

    def _finish(self, call: Call) -> None:
        route = call.route.name if call.route else "unknown"
        self._model.metrics.finished(route, call.reply.status)
        if self._model.config.access_log:
            took_ms = (time.monotonic() - call.began) * 1000
            fields = (call.id, call.reply.status, self._model.name, route, took_ms)
            log.info("access id=%s status=%d model=%s route=%s ms=%.1f", *fields)

    async def _time_out(self) -> None:
        limit = self._limits.request_timeout_s
        while True:
            await asyncio.sleep(min(0.25, limit / 4))
            for call in self._in_flight.values():
                if time.monotonic() - call.began < limit:
                    break
                if not call.reply.ended:
                    self._model.metrics.refused("request_timeout_s")
                problem = f"The request took over {limit:g} s (limits.request_timeout_s)."
                call.abort(RequestError(problem, 504))

    def _follow_engine(self) -> None:
        service = self._supervisor.service
        self._dispatcher = Dispatcher(self._model, service) if service else None

    def _engine_changed(self) -> None:
        for call in self._in_flight.values():
            call.abort(engine_died())
        self._follow_engine()
        if self._dispatcher:
            self._model.metrics.rebuilds.inc()
        if self._has_plugin:
            self._front_end.announce(host.status_message(self.status()))

    def status(self) -> dict[str, Any]:
        """What the plugin's Status class reads."""
        status: dict[str, Any] = {"state": self._supervisor.state, "cause": self._supervisor.cause}
        if (service := self._supervisor.service) and self._dispatcher:
            status |= {
                "names": service.model_names,
                "routes": self._dispatcher.paths,
                "ranks": service.ranks,
                "max_in_flight": self._limits.max_in_flight,
                "retries": self._limits.engine_retries,
                "drain_timeout_s": self._limits.drain_timeout_s,
                "access_log": self._model.config.access_log,
            }
        return status

    def _describe(self) -> dict[str, Any]:
        settings = dict(self._model.config.engine)
        if "hf_token" in settings:
            settings["hf_token"] = "(hidden)"
        status = self.status()
        service = self._supervisor.service
        return {
            **{key: status[key] for key in ("state", "cause", "names", "routes") if key in status},
            "in_flight": len(self._in_flight),
            "engine_rebuilds": self._supervisor.rebuilds,
            "plugin": self._has_plugin,
            "fast_path": bool(self._dispatcher and self._dispatcher.fast),
            "tsvllm_version": __version__,
            "vllm_version": installed_vllm(),
            "vllm_engine_config": settings,
            "engine": service.settings() if service else None,
            "limits": asdict(self._limits),
        }
