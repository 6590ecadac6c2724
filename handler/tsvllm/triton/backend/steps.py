"""The first and last steps of an ensemble. They load the tokenizer, but no weights."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from tsvllm.engine.generation.decoding import Decoder
from tsvllm.engine.generation.prompts import Prompts, load_renderer
from tsvllm.engine.generation.request import Values
from tsvllm.engine.generation.run import client_errors
from tsvllm.engine.options.build import engine_arguments
from tsvllm.errors import RequestError
from tsvllm.triton.backend import cancellation, host
from tsvllm.triton.protocol import tensors
from tsvllm.triton.protocol.request import read_request
from tsvllm.triton.protocol.tensors import Tensor

# How long after a request's time limit its last tokens may still be waiting in Triton's queue.
_GRACE_S = 600


class Step:
    """A model with at most one reply for each request."""

    outputs: tuple[Tensor, ...]

    def __init__(self, args: Mapping[str, str]) -> None:
        config = host.settings(args)
        self._limits = config.limits
        self._arguments = engine_arguments(config)
        self._renderer = load_renderer(self._arguments)

    def _reply(self, inputs: Values, call: Any) -> Values | None:
        raise NotImplementedError

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            try:
                with client_errors():
                    reply = self._reply(host.read_inputs(request), request)
                    response = None if reply is None else host.response(reply, self.outputs)
            except Exception as error:
                response = host.error_response(error)
            request.get_response_sender().send(response, host.FINAL)

    def close(self) -> None:
        self._renderer.shutdown()


class Preprocess(Step):
    outputs = (tensors.INPUT_IDS,)

    def __init__(self, args: Mapping[str, str]) -> None:
        super().__init__(args)
        self._prompts = Prompts(self._renderer, self._arguments)
        self._loop = asyncio.new_event_loop()

    def _reply(self, inputs: Values, call: Any) -> Values | None:
        request = read_request(inputs, {}, self._limits)
        return {"input_ids": self._loop.run_until_complete(self._prompts.token_ids(request))}


class Postprocess(Step):
    """It is a decoupled model, so that a probe for cancellation can end with no reply."""

    outputs = tensors.OUTPUTS

    def __init__(self, args: Mapping[str, str]) -> None:
        super().__init__(args)
        self._decoder = Decoder(self._renderer.tokenizer, self._limits.request_timeout_s + _GRACE_S)

    def _reply(self, inputs: Values, call: Any) -> Values | None:
        progress = json.loads(inputs["progress"][0])
        if "error" in progress:
            raise RequestError(*progress["error"])
        if "probe" not in progress:
            return self._decoder.reply(inputs["output_ids"], progress)
        if call.is_cancelled():
            cancellation.report_cancelled(*progress["probe"])
        return None
