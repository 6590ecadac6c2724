"""Small requests whose outcome is forced, whatever the weights are.

They go straight to the engine, past AsyncLLM and our records, so no metric or usage counts them.
"""

import logging
import uuid
from typing import Any

from tsvllm.engine.features import Broken
from tsvllm.engine.inside import notes

log = logging.getLogger("tsvllm")

_REPLY_TOKENS = 5
_SHRINK = 10_000.0


class Sender:
    def __init__(self, llm: Any, client: Any) -> None:
        self.client = client
        self._llm = llm
        # Two tokens in the middle of the vocabulary, where the special ones are not.
        first = llm.model_config.get_vocab_size() // 2
        self.prompt = [first, first + 1]

    def make(self, note: notes.Note, **sampling: Any) -> Any:
        """The engine's request, or None for a model that does not take such a one."""
        from vllm import SamplingParams
        from vllm.exceptions import VLLMValidationError

        config = self._llm.model_config
        if config.runner_type != "generate" or config.is_encoder_decoder:
            return None
        name = f"tsvllm-check-{uuid.uuid4().hex}"
        prompt = {"type": "token", "prompt_token_ids": self.prompt, "cache_salt": name}
        params = SamplingParams(temperature=0, ignore_eos=True, **sampling)
        try:
            request = self._llm.input_processor.process_inputs(
                name, prompt, params, supported_tasks=("generate",), data_parallel_rank=0
            )
        except (ValueError, VLLMValidationError) as error:
            log.info("a check is left out, since this model refuses its request: %s", error)
            return None
        request.external_req_id = name
        request.trace_headers = notes.attach(note, None)
        return request

    async def send(self, requests: list[Any]) -> None:
        for request in requests:
            await self.client.add_request_async(request)

    async def replies(self, requests: list[Any]) -> dict[str, list[int]]:
        """Each request's new tokens by its id, in the order in which they ended."""
        unfinished: dict[str, list[int]] = {request.request_id: [] for request in requests}
        finished = {}
        while unfinished:
            for output in (await self.client.get_output_async()).outputs:
                unfinished[output.request_id] += output.new_token_ids
                if output.finish_reason is not None:
                    finished[output.request_id] = unfinished.pop(output.request_id)
        return finished


async def resume(sender: Sender) -> None:
    """A resumed reply must go on as the whole one does, which takes its penalties and its count.

    The repetition penalty shrinks the model's own say in the prompt's two tokens to nothing, and
    leaves them at 1003 and 1000. Each use then costs a token 2, so every choice is won by 1.
    """
    a, b = sender.prompt
    whole, cut = [a, a, b, a, b], 2
    sampling = {
        "logit_bias": {a: 1, b: 1},
        "repetition_penalty": _SHRINK,
        "frequency_penalty": 2.0,
        "max_tokens": _REPLY_TOKENS,
    }
    requests = [sender.make(notes.Note(tokens=so_far), **sampling) for so_far in ([], whole[:cut])]
    if None in requests:
        return
    for request in requests:  # only now, since vLLM would hold a bias to 100
        request.sampling_params.logit_bias = {a: 1003 * _SHRINK, b: 1000 * _SHRINK}
    await sender.send(requests)
    replies = await sender.replies(requests)
    undisturbed, resumed = (replies[request.request_id] for request in requests)
    if undisturbed != whole:
        log.info("resumption is checked only by its count, since this sampler cannot be forced")
    if len(resumed) != len(undisturbed) - cut:
        raise Broken(f"a resumed reply had {cut + len(resumed)} tokens, not {len(undisturbed)}")
    if undisturbed == whole and resumed != whole[cut:]:
        raise Broken("a resumed reply lost the penalties of its earlier tokens")


async def fair_share(sender: Sender) -> None:
    """With one place in the engine, a key's only request must not wait for all of another's."""
    requests = [sender.make(notes.Note(key=key), max_tokens=1) for key in "aaab"]
    if None in requests:
        return
    limit_running = sender.client.call_utility_async
    await limit_running("tsvllm_limit_running", 0)
    try:
        await sender.send(requests)
        await limit_running("tsvllm_limit_running", 1)
        *_, last = await sender.replies(requests)
    finally:
        await limit_running("tsvllm_limit_running", None)
    if last == requests[-1].request_id:
        raise Broken("a key's only request waited for all those of another key")
