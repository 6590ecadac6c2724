"""vLLM's engine as a decoupled Triton model: with text in and out, or as an ensemble's step."""

import asyncio
import gc
import json
import os
import secrets
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from itertools import count
from typing import Any

import uvloop

from tsvllm.engine.generation.decoding import Progress, progress_reports
from tsvllm.engine.generation.prompts import Prompts
from tsvllm.engine.generation.request import Values
from tsvllm.engine.generation.run import Generation, client_errors, is_engine_death, load_adapters
from tsvllm.engine.lifecycle import forking
from tsvllm.engine.options.build import engine_arguments, start_engine
from tsvllm.errors import RequestError
from tsvllm.system.processes import end_with_parent
from tsvllm.triton.backend import cancellation, host
from tsvllm.triton.protocol import tensors
from tsvllm.triton.protocol.request import read_request

# Triton does not announce a cancellation; it has to be asked.
_POLL_S = 0.2
_POLLS_A_PROBE = 5
_ENGINE_DIED = "vLLM's engine has died; load the model again"


class TextEngine:
    """Triton's thread hands each request to one long-lived loop, which owns the engine."""

    outputs: tuple[tensors.Tensor, ...] = tensors.OUTPUTS

    def __init__(self, args: Mapping[str, str]) -> None:
        if args["model_instance_kind"] == "GPU":
            os.environ["CUDA_VISIBLE_DEVICES"] = _visible_device(args["model_instance_device_id"])
        config = host.settings(args)
        forking.enable()
        end_with_parent()  # Triton may exit or be killed without unloading the model
        arguments = engine_arguments(config)
        self._limits = config.limits
        self._engine = start_engine(arguments)
        self._running: set[asyncio.Task[None]] = set()
        # Each call to Triton waits for its answer, so all are made off the loop, in order.
        self._caller = ThreadPoolExecutor(1, "triton-calls")
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self._prompts = Prompts(self._engine.renderer, arguments)
            self._adapters = self._wait(self._load_adapters(arguments.lora_modules or []))
        except BaseException:
            self.close()
            raise

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _load_adapters(self, modules: list[Any]) -> dict[str, Any]:
        loading = asyncio.create_task(load_adapters(self._engine, modules))
        while await self._is_pending(loading):
            pass
        return loading.result()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                inputs, parameters = host.read_inputs(request), host.read_parameters(request)
            except RequestError as error:
                self._fail(sender, error)
            else:
                self._loop.call_soon_threadsafe(self._admit, sender, inputs, parameters)

    def _admit(self, sender: Any, inputs: Values, parameters: dict[str, Any]) -> None:
        most = self._limits.max_in_flight
        if len(self._running) >= most:
            busy = RequestError(f"{most} requests are running already (limits.max_in_flight)", 429)
            self._caller.submit(self._fail, sender, busy)
            return
        task = self._loop.create_task(self._serve(sender, inputs, parameters))
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def _serve(self, sender: Any, inputs: Values, parameters: dict[str, Any]) -> None:
        work = asyncio.create_task(self._answer(sender, inputs, parameters))
        try:
            await self._watch(work, sender)
            # Only here does a request end, so it cannot end twice.
            self._caller.submit(self._send, sender, work.result(), host.FINAL)
            return
        except asyncio.CancelledError:
            failure: Exception = RequestError("the model is being unloaded", 503)
        except Exception as error:
            failure = RequestError(_ENGINE_DIED, 503) if is_engine_death(error) else error
        work.cancel()
        with suppress(Exception, asyncio.CancelledError):
            await work
        self._caller.submit(self._fail, sender, failure)

    async def _watch(self, work: "asyncio.Task[Values]", sender: Any) -> None:
        timeout = self._limits.request_timeout_s
        deadline, polls = self._loop.time() + timeout, self._polls(sender)
        while await self._is_pending(work):
            if self._loop.time() > deadline:
                raise RequestError(f"no end after {timeout:g} s (limits.request_timeout_s)", 504)
            if await self._call(next, polls):
                raise RequestError("Request was cancelled", host.CANCELLED)

    def _polls(self, sender: Any) -> Iterator[bool]:
        """Each item says whether the request's client has left by now."""
        while True:
            yield sender.is_cancelled()

    async def _is_pending(self, work: "asyncio.Task[Any]") -> bool:
        """Waits a moment for `work`. Raises if the engine has died, as vLLM would wait for ever."""
        await asyncio.wait([work], timeout=_POLL_S)
        if self._engine.errored and not work.done():
            raise RequestError(_ENGINE_DIED, 503)
        return not work.done()

    async def _answer(self, sender: Any, inputs: Values, parameters: dict[str, Any]) -> Values:
        """Sends every reply but the last, which it returns."""
        with client_errors():
            request = read_request(inputs, parameters, self._limits)
            generation = Generation(self._engine, request, self._adapters, self._limits)
            async with aclosing(self._replies(generation, inputs)) as replies:
                async for reply in replies:
                    if not generation.finished:
                        # While this waits, vLLM merges new tokens into one next reply.
                        await self._call(self._send, sender, reply, 0)
        return reply

    async def _replies(
        self, generation: Generation, inputs: Values
    ) -> AsyncGenerator[Values, None]:
        token_ids = await self._prompts.token_ids(generation.request)
        async with aclosing(generation.steps(token_ids)) as steps:
            async for _ in steps:
                yield generation.reply()

    async def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._loop.run_in_executor(self._caller, function, *args)

    def _send(self, sender: Any, reply: Values, flags: int) -> None:
        sender.send(host.response(reply, self.outputs), flags)

    def _fail(self, sender: Any, error: Exception) -> None:
        sender.send(host.error_response(error), host.FINAL)

    async def _drain(self) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=self._limits.drain_timeout_s)
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def close(self) -> None:
        self._wait(self._drain())
        self._caller.shutdown()
        self._engine.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        # Left to the interpreter's exit, the engine's destructor would print a traceback.
        del self._engine
        gc.collect()


class TokenEngine(TextEngine):
    """The middle of an ensemble: token ids in, token ids out."""

    outputs = (tensors.OUTPUT_IDS, tensors.PROGRESS)

    def __init__(self, args: Mapping[str, str]) -> None:
        super().__init__(args)
        # An export without this parameter has a postprocessing model that fails on a probe.
        self._probes = tensors.PROBES in json.loads(args["model_config"])["parameters"]
        self._inbox = cancellation.Inbox()

    async def _replies(
        self, generation: Generation, inputs: Values
    ) -> AsyncGenerator[Values, None]:
        async with aclosing(progress_reports(generation, inputs["input_ids"])) as reports:
            async for token_ids, progress in reports:
                yield _to_postprocessing(progress, token_ids)

    def _fail(self, sender: Any, error: Exception) -> None:
        """Postprocessing raises the error, once it has answered all that came before.

        Triton never releases a request that fails while another of its steps is under way, and
        can then neither unload the ensemble nor stop.
        """
        error = host.error_for_client(error)
        self._send(sender, _to_postprocessing({"error": [str(error), error.status]}), host.FINAL)

    def _polls(self, sender: Any) -> Iterator[bool]:
        name = secrets.token_hex(16)
        for number in count(1):
            if self._probes and number % _POLLS_A_PROBE == 0:
                self._send(sender, _to_postprocessing({"probe": [self._inbox.name, name]}), 0)
            yield sender.is_cancelled() or self._inbox.is_cancelled(name)


def _to_postprocessing(progress: Progress, token_ids: Sequence[int] = ()) -> Values:
    return {"output_ids": list(token_ids), "progress": [json.dumps(progress)]}


def _visible_device(number: str) -> str:
    """Triton's number of a GPU is an index into CUDA_VISIBLE_DEVICES, if that is set."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return allowed.split(",")[int(number)] if allowed else number
