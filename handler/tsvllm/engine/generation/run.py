"""Runs one request on vLLM's engine, and shapes its outputs as Triton's vLLM backend does."""

import asyncio
import base64
import json
import struct
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from jinja2 import TemplateError

from tsvllm.config import Limits
from tsvllm.engine.generation.request import GenerateRequest, Values
from tsvllm.engine.generation.sampling import sampling_params
from tsvllm.errors import RequestError

_LOWEST_FLOAT32 = -3.4e38


@contextmanager
def client_errors() -> Iterator[None]:
    """Turns vLLM's refusals of a request into RequestError. A dead engine's error passes."""
    from vllm import exceptions
    from vllm.v1.engine.exceptions import EngineGenerateError

    try:
        yield
    except exceptions.GracefulHTTPError as error:
        raise RequestError(str(error), error.http_status) from error
    except (exceptions.VLLMClientError, ValueError, TemplateError) as error:
        raise RequestError(str(error)) from error
    except EngineGenerateError as error:
        if isinstance(error.__cause__, (ValueError, OverflowError)):
            raise RequestError(str(error.__cause__)) from error
        raise


def is_engine_death(error: Exception) -> bool:
    from vllm.v1.engine.exceptions import EngineDeadError

    return isinstance(error, EngineDeadError)


class Generation:
    """One request. `new[i]` is what sequence i has added at the current step, if anything."""

    def __init__(
        self, engine: Any, request: GenerateRequest, adapters: Mapping[str, Any], limits: Limits
    ) -> None:
        from vllm.sampling_params import RequestOutputKind

        if engine.model_config.runner_type != "generate":
            raise RequestError("this model does not support 'generate' requests")
        self.engine = engine
        self.request = request
        self.id = f"triton-{uuid.uuid4().hex}"
        self.adapter = _adapter(request.parameters.get("lora_name"), adapters)
        self.params = params = sampling_params(request.parameters, limits)
        params.output_kind = RequestOutputKind["DELTA" if request.stream else "FINAL_ONLY"]
        if most := engine.model_config.override_generation_config.get("max_new_tokens"):
            params.max_tokens = min(params.max_tokens or most, most)
        self._has_logprobs = params.num_logprobs is not None
        if "cumulative_logprob" in request.extras and not self._has_logprobs:
            params.logprobs = 0  # vLLM adds them up only when it reports them
        self.new: list[Any] = []
        self.finished = False
        self._latest: list[Any] = [None] * params.n
        self._input_length = 0

    async def steps(self, token_ids: list[int]) -> AsyncGenerator[None, None]:
        """Pauses whenever there is a reply to send. Closing it aborts the generation."""
        prompt = await self._prompt(token_ids)
        outputs = self.engine.generate(prompt, self.params, self.id, lora_request=self.adapter)
        async with aclosing(outputs):
            async for output in outputs:
                self.new = [None] * len(self._latest)
                for part in output.outputs:
                    if part.finish_reason == "error":
                        raise RequestError("the engine failed on this request", 500)
                    self.new[part.index] = self._latest[part.index] = part
                self.finished = output.finished
                self._input_length = len(output.prompt_token_ids)
                yield

    async def _prompt(self, token_ids: list[int]) -> Any:
        prompt: dict[str, Any] = {"prompt_token_ids": token_ids}
        if images := self.request.images:
            if not self.engine.model_config.is_multimodal_model:
                raise RequestError("this model does not take the input 'image'")
            most = self.engine.model_config.multimodal_config.get_limit_per_prompt("image")
            if len(images) > most:
                raise RequestError(f"'image' takes at most {most} images, not {len(images)}")
            prompt["multi_modal_data"] = {"image": await asyncio.to_thread(_decode, images)}
        try:
            (rendered,) = await self.engine.renderer.render_cmpl_async([prompt])
        except AssertionError as error:
            if not images:
                raise
            problem = f"the prompt needs the model's placeholder for each 'image': {error}"
            raise RequestError(problem) from error
        return rendered

    def reply(self) -> Values:
        texts = [self.request.echo + part.text if part else "" for part in self.new]
        return {"text_output": texts, **self.extras()}

    def extras(self) -> Values:
        """The outputs besides the text that the request asked for."""
        wanted = self.request.extras
        values: Values = {}
        if "finish_reason" in wanted:
            values["finish_reason"] = [str(part and part.finish_reason) for part in self._latest]
        if "cumulative_logprob" in wanted:
            values["cumulative_logprob"] = [
                _float32(part.cumulative_logprob if part else 0) for part in self._latest
            ]
        if "logprobs" in wanted:
            values["logprobs"] = [
                _logprobs(part) if self._has_logprobs else "null" for part in self.new
            ]
        if "num_input_tokens" in wanted:
            values["num_input_tokens"] = [self._input_length]
        if "num_output_tokens" in wanted:
            values["num_output_tokens"] = [len(part.token_ids) if part else 0 for part in self.new]
        return values


async def load_adapters(engine: Any, modules: list[Any]) -> dict[str, Any]:
    """Loads those of `--lora-modules`, for an engine that has no API server to do it."""
    from vllm.lora.request import LoRARequest

    adapters = {x.name: LoRARequest(x.name, i, x.path) for i, x in enumerate(modules, 1)}
    for adapter in adapters.values():
        await engine.add_lora(adapter)
    return adapters


def _adapter(name: Any, adapters: Mapping[str, Any]) -> Any:
    if name is None:
        return None
    if not isinstance(name, str) or name not in adapters:
        known = f"The adapters are {', '.join(adapters)}." if adapters else "There are none."
        raise RequestError(f"'lora_name' names no adapter: {name!r}. {known}")
    return adapters[name]


def _decode(images: list[str]) -> list[Any]:
    from vllm.multimodal.media import ImageMediaIO

    decoded = []
    for index, image in enumerate(images):
        try:
            # Not strict, because the `base64` command breaks lines and Triton takes that.
            decoded.append(ImageMediaIO().load_bytes(base64.b64decode(image)))
        except ValueError as error:
            raise RequestError(f"'image[{index}]' is not an image in base64: {error}") from None
    return decoded


def _float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", max(_LOWEST_FLOAT32, number)))[0]


def _logprobs(part: Any) -> str:
    return json.dumps(
        [
            {
                token: {"logprob": x.logprob, "rank": x.rank, "decoded_token": x.decoded_token}
                for token, x in position.items()
            }
            for position in (part.logprobs if part else None) or ()
        ]
    )
