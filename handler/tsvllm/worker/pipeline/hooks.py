"""Turns requests and replies into the dicts that a user's hooks see, and back into bytes."""

import asyncio
import copy
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tsvllm.engine.exchange import EVENT_STREAM, JSON, Collector
from tsvllm.errors import ModelError, RequestError
from tsvllm.worker.pipeline import routes, sse
from tsvllm.worker.pipeline.call import Call, fail_if_unfinished
from tsvllm.worker.pipeline.reply import dumps
from tsvllm.worker.process.setup import log
from tsvllm.worker.replica import Replica


class Request(dict[str, Any]):
    """A request's JSON body, with where it went and how it came."""

    # The worker's own view of the request. It is not for hooks, and may change in any release.
    call: Call

    def __init__(
        self,
        body: Mapping[str, Any],
        path: str,
        headers: Mapping[str, str],
        id: str,
        key: str | None = None,
    ) -> None:
        super().__init__(body)
        self.path = path
        self._all_headers = headers
        self.id = id
        self.key = key
        # Free for the hooks: what one leaves here, the next finds.
        self.state: dict[str, Any] = {}

    @cached_property
    def headers(self) -> dict[str, str]:
        return {name: value for name, value in self._all_headers.items() if name[:1] != ":"}


Postprocess = Callable[[dict[str, Any], Request], Awaitable[Mapping[str, Any] | None]]


@dataclass
class _Handling:
    """One run of `handle`."""

    call: Call
    # The model's latest answer, whose status and headers the client gets.
    answer: Collector = field(default_factory=Collector)
    tasks: list["asyncio.Future[None]"] = field(default_factory=list)
    result: Any = None


# A hook may pass any dict to `inference`, which must still know whose request it serves.
_HANDLING: ContextVar[_Handling] = ContextVar("handling")


class Runner:
    """Calls the handler's `handle` for a call, and sends the client what that returns."""

    def __init__(
        self, handle: Callable[[Request, Any], Awaitable[Any]], context: Any, hooks: Collection[str]
    ) -> None:
        self._handle = handle
        self._context = context
        self._has_hooks = bool(hooks)

    async def __call__(self, call: Call) -> None:
        payload = call.payload if isinstance(call.payload, dict) else None
        request = Request(payload or {}, call.path, call.headers, call.id, call.owner.key or None)
        request.call = call
        if not self._has_hooks:
            await self._handle(request, self._context)
            return
        if payload is None and call.route.body == "json":
            # vLLM might parse what we could not, and the body would then slip past a user's filter.
            raise RequestError("The body must be a JSON object.")
        handling = _Handling(call)
        _HANDLING.set(handling)
        try:
            result = await self._handle(request, self._context)
            if not call.reply.ended:
                # An override of `handle` that only wraps ours need not return anything.
                await _send(handling.result if result is None else result, handling)
        except SystemExit as error:  # asyncio would end the worker, and its other requests too
            raise RuntimeError("a hook called sys.exit") from error
        finally:
            for task in handling.tasks:
                task.cancel()


def has_body() -> bool:
    call = _HANDLING.get().call
    return bool(call.body) if call.route is routes.OTHER else call.route.body != "none"


def replace_body(request: Request, result: Mapping[str, Any] | None) -> None:
    """Takes what `preprocess` did: a change in place, or a new body."""
    if result is not None and result is not request:
        body = dict(_checked(result, "preprocess"))
        request.clear()
        request.update(body)
    _set_body(_HANDLING.get().call, request)


def _set_body(call: Call, body: Mapping[str, Any]) -> None:
    if call.payload is not None:
        call.payload = dict(body)
        call.body = dumps(call.payload)


async def ask(replica: Replica, body: Mapping[str, Any]) -> Any:
    """The model's reply as a dict, its events as dicts, or any other reply as a Collector."""
    handling = _HANDLING.get()
    call, answer = copy.copy(handling.call), Collector()
    _set_body(call, _checked(body, "the caller of inference"))
    # vLLM changes a body as it validates it, and the hooks may use theirs again.
    call.payload = call.payload if call.payload is None else json.loads(call.body)
    task = asyncio.ensure_future(replica.answer(call, answer))
    task.add_done_callback(lambda _: fail_if_unfinished(answer, task))
    handling.tasks.append(task)
    await answer.has_begun.wait()
    handling.answer = answer
    if answer.status < 400 and answer.content_type.startswith(EVENT_STREAM):
        return _events(answer, task)
    data = await answer.read_all()
    if answer.status >= 400:
        raise ModelError(data, answer.status, answer.headers)
    reply = json.loads(data) if data and answer.content_type.startswith(JSON) else None
    return reply if isinstance(reply, dict) else answer


async def _events(answer: Collector, task: "asyncio.Future[None]") -> AsyncIterator[dict[str, Any]]:
    try:
        async for data in sse.read(answer.pieces()):
            if data.startswith(b"{"):
                event = json.loads(data)
                if event.get("error"):
                    raise ModelError(data, 500, {})
                yield event
    finally:
        task.cancel()  # a hook that stops reading has no use for more tokens


async def result_of(inference: Any) -> Any:
    """An override may be a coroutine that returns events, or a generator that yields them."""
    return await inference if inspect.isawaitable(inference) else inference


async def edit(reply: Any, postprocess: Postprocess, request: Request) -> Any:
    async def edited(one: Mapping[str, Any]) -> Mapping[str, Any]:
        one = dict(_checked(one, "inference"))
        result = await postprocess(one, request)
        return one if result is None else _checked(result, "postprocess")

    async def each_edited(events: Any) -> AsyncIterator[Mapping[str, Any]]:
        async for event in events:
            yield await edited(event)

    if isinstance(reply, Collector):
        return reply
    if isinstance(reply, AsyncIterator):
        return each_edited(reply)
    if has_body() or request.path.startswith("/v1/responses"):
        return await edited(reply)
    try:
        return await edited(copy.deepcopy(reply))
    except (LookupError, TypeError, AttributeError) as error:
        # A hook that expects a completion must not take the list of models down with it.
        log.debug("postprocess failed on %s, so that reply is unchanged: %r", request.path, error)
        return reply


def remember(reply: Any) -> Any:
    _HANDLING.get().result = reply
    return reply


async def _send(result: Any, handling: _Handling) -> None:
    call, answer = handling.call, handling.answer
    status, headers = (answer.status, answer.headers) if 0 < answer.status < 400 else (200, {})
    if isinstance(result, list) and len(result) == 1:  # TorchServe's batch of one
        [result] = result
    if isinstance(result, Collector):
        call.reply.whole(result.status, result.content_type, result.body, result.headers)
    elif isinstance(result, AsyncIterator):
        call.reply.start(status, f"{EVENT_STREAM}; charset=utf-8", headers)
        await _send_events(result, call)
    else:
        call.reply.whole(status, JSON, dumps(dict(_checked(result, "inference"))), headers)


async def _send_events(events: Any, call: Call) -> None:
    """Anthropic's and the Responses API name their events. OpenAI's others end in [DONE]."""
    are_named = bool(call.reply.error_event)
    async for event in events:
        call.reply.write(sse.encode(dict(_checked(event, "inference")), are_named))
    is_tritons = call.route.served_by == "triton"
    call.reply.write(b"" if are_named or is_tritons else sse.DONE, last=True)


def _checked(result: object, hook: str) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        raise TypeError(f"{hook} must give a dict, not {type(result).__name__}")
    return result
