"""Carries an ensemble's token ids from its engine to its postprocessing, and makes text of them.

One character can span several tokens, so a step's tokens cannot be decoded alone. Postprocessing
keeps one of vLLM's own detokenizers for each sequence, and so gives exactly the engine's text.
"""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import islice
from types import SimpleNamespace
from typing import Any

from cachetools import TTLCache

from tsvllm.engine.generation.request import Values
from tsvllm.engine.generation.run import Generation
from tsvllm.errors import RequestError

Progress = dict[str, Any]
_TEXT_OPTIONS = (
    *("stop", "include_stop_str_in_output", "min_tokens", "max_tokens", "detokenize"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)


async def progress_reports(
    generation: Generation, prompt: list[int]
) -> AsyncGenerator[tuple[list[int], Progress], None]:
    """For each step, the new tokens of all sequences, and what Decoder needs to know of them."""
    params, request = generation.params, generation.request
    options = {name: getattr(params, name) for name in _TEXT_OPTIONS}
    opening = {"prompt": prompt, "options": options}
    # The engine needs text only to find stop strings and to name the tokens of logprobs.
    params.detokenize &= bool(params.stop) or "logprobs" in request.extras
    number = 0
    async with aclosing(generation.steps(prompt)) as steps:
        async for _ in steps:
            progress = {
                "request": generation.id,
                "number": number,
                "last": generation.finished,
                "echo": request.echo,
                "sequences": [_describe(part) for part in generation.new],
                "extras": generation.extras(),
            }
            token_ids = [token for part in generation.new if part for token in part.token_ids]
            yield token_ids, progress | (opening if number == 0 else {})
            number += 1


def _describe(part: Any) -> tuple[int, bool, bool]:
    """How many new tokens a sequence has, if it has ended, and if a stop token ended it."""
    if part is None:
        return 0, False, False
    by_token = part.finish_reason == "stop" and not isinstance(part.stop_reason, str)
    return len(part.token_ids), part.finish_reason is not None, by_token


class Decoder:
    def __init__(self, tokenizer: Any, lifetime_s: float) -> None:
        self._tokenizer = tokenizer
        # The detokenizers of each stream, by its request and the number of its next report. A
        # request that fails or is cancelled sends no last report, so its entry must expire.
        self._streams: TTLCache[tuple[str, int], list[Any]] = TTLCache(math.inf, lifetime_s)

    def reply(self, token_ids: list[int], progress: Progress) -> Values:
        request, number = progress["request"], progress["number"]
        detokenizers = (
            self._streams.pop((request, number), None) if number else self._open(progress)
        )
        if detokenizers is None:
            problem = "postprocessing missed a part of this stream; it must have one instance only"
            raise RequestError(problem, 500)
        if not progress["last"]:
            self._streams[request, number + 1] = detokenizers
        tokens, texts = iter(token_ids), []
        for index, (count, ended, by_token) in enumerate(progress["sequences"]):
            detokenizer = detokenizers[index]
            detokenizer.update(list(islice(tokens, count)), by_token)
            texts.append(progress["echo"] + detokenizer.get_next_output_text(ended, delta=True))
        return {"text_output": texts, **progress["extras"]}

    def _open(self, progress: Progress) -> list[Any]:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.engine.detokenizer import IncrementalDetokenizer

        params = SamplingParams(**progress["options"])
        request = SimpleNamespace(
            request_id=progress["request"],
            prompt_token_ids=progress["prompt"],
            prompt_embeds=None,
            sampling_params=params,
        )
        tokenizer = self._tokenizer if params.detokenize else None
        return [
            IncrementalDetokenizer.from_new_request(tokenizer, request)
            for _ in progress["sequences"]
        ]
