"""A twin of vLLM's app that has the tool parser which we found.

Only requests that let the model call a tool go there, so every other reply stays as it was. The
twin is made for the first such request, which keeps the search for a parser out of a start.
"""

import asyncio
import copy
import logging
from typing import Any, NamedTuple
from unittest import mock

from starlette.datastructures import State

from tsvllm.engine.fast_path.service import FastPath
from tsvllm.engine.lifecycle.process import off_the_loop
from tsvllm.engine.parsers.search import NoParser
from tsvllm.engine.parsers.tools import find_parser

log = logging.getLogger("tsvllm")

_MODELS = "openai_serving_models"


class Paths(NamedTuple):
    """The two ways to serve a request: vLLM's FastAPI app, and our fast path."""

    fastapi: Any
    fast: FastPath | None


def may_call_tools(payload: object) -> bool:
    """Whether the request lets the model call a tool, in any of the APIs.

    Anthropic's API takes an empty list of tools or a null choice to mean "auto".
    """
    if not isinstance(payload, dict):
        return False
    choice = payload.get("tool_choice")
    kind = choice.get("type") if isinstance(choice, dict) else choice
    return kind != "none" and not (choice is None and payload.get("tools") is None)


class WithTools:
    def __init__(self, plain: Paths, llm: Any, tasks: tuple[str, ...]) -> None:
        self._plain, self._llm, self._tasks = plain, llm, tasks
        self._making: asyncio.Future[Paths] | None = None

    async def paths(self) -> Paths:
        """If no parser is found, these are the plain ones, on which vLLM refuses the request."""
        self._making = self._making or asyncio.ensure_future(self._make())
        return await asyncio.shield(self._making)

    async def _make(self) -> Paths:
        app, fast = self._plain
        try:
            choice = await off_the_loop(find_parser, self._llm.renderer, app.state.args)
            twin = copy.copy(app)  # with the same routes and middleware, which read its state
            twin.state = await self._state_with(choice.parser)
            paths = Paths(twin, fast and fast.for_app(twin))
        except Exception as error:
            is_expected = isinstance(error, NoParser)
            cause = error if is_expected else NoParser("tool", f"the search met {error!r}")
            log.warning("%s", cause, exc_info=not is_expected)
            return self._plain
        log.log(logging.WARNING if choice.is_a_tie else logging.INFO, "%s", choice)
        return paths

    async def _state_with(self, parser: str) -> State:
        """Builds vLLM's services again with this parser. They share the adapters and Responses."""
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state

        plain = self._plain.fastapi.state
        args = copy.copy(plain.args)
        args.enable_auto_tool_choice, args.tool_call_parser = True, parser
        state = _KeepingModels(dict(plain._state))
        with (  # both have been done, and are slow
            mock.patch.object(getattr(plain, _MODELS), "init_static_loras", mock.AsyncMock()),
            mock.patch.object(self._llm.renderer, "warmup", create=True),
        ):
            await init_app_state(self._llm, state, args, self._tasks)
        for name, store in vars(plain.openai_serving_responses).items():
            if isinstance(store, dict | asyncio.Lock):
                setattr(state.openai_serving_responses, name, store)
        return state


class _KeepingModels(State):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != _MODELS:
            super().__setattr__(name, value)
