"""Small requests whose right outcome is known, whatever the weights are.

They go straight to the engine, past AsyncLLM and our records, so no metric or usage counts them.
"""

import logging
import uuid
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tsvllm.engine.features import Broken
from tsvllm.engine.inside import notes
from tsvllm.engine.inside.scheduler import FEWEST_TOKENS_ON_HOST

log = logging.getLogger("tsvllm")

_SHRINK = 10_000.0
_TOP_LOGPROBS = 5


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    top_logprobs: list[float] = field(default_factory=list)  # a few for each token, if asked for
    cached_tokens: int = 0
    steps: int = 0

    def distance_to(self, other: "Reply") -> float:
        pairs = zip(self.top_logprobs, other.top_logprobs, strict=True)
        return fmean(abs(ours - theirs) for ours, theirs in pairs)


class Sender:
    def __init__(self, llm: Any, client: Any) -> None:
        self.client = client
        self.config = llm.vllm_config
        self._llm = llm
        # Two tokens in the middle of the vocabulary, where the special ones are not.
        first = llm.model_config.get_vocab_size() // 2
        self.prompt = [first, first + 1]

    def make(
        self, note: notes.Note, tokens: list[int] | None = None, salt: str = "", **sampling: Any
    ) -> Any:
        """The engine's request, or None for a model that does not take such a one."""
        from vllm import SamplingParams
        from vllm.exceptions import VLLMValidationError

        config = self._llm.model_config
        if config.runner_type != "generate" or config.is_encoder_decoder:
            return None
        name = f"tsvllm-check-{uuid.uuid4().hex}"
        prompt = {"type": "token", "prompt_token_ids": tokens or self.prompt}
        prompt["cache_salt"] = salt or name
        params = SamplingParams(ignore_eos=True, **{"temperature": 0} | sampling)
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

    async def replies(self, requests: list[Any]) -> dict[str, Reply]:
        """Each request's reply by its id, in the order in which they ended."""
        unfinished = {request.request_id: Reply() for request in requests}
        finished = {}
        while unfinished:
            outputs = await self.client.get_output_async()
            for index, output in enumerate(outputs.outputs):
                reply = unfinished[output.request_id]
                reply.tokens += output.new_token_ids
                reply.top_logprobs += _top_logprobs(outputs, index)
                reply.steps += 1
                if output.prefill_stats:
                    reply.cached_tokens = output.prefill_stats.num_cached_tokens
                if output.finish_reason is not None:
                    finished[output.request_id] = unfinished.pop(output.request_id)
        return finished

    async def reply_with_logprobs(self, request: Any) -> Reply:
        # This is set after validation, which refuses it if max_logprobs is 0.
        request.sampling_params.logprobs = _TOP_LOGPROBS
        await self.send([request])
        return (await self.replies([request]))[request.request_id]

    def make_forced(self, note: notes.Note, **sampling: Any) -> Any:
        """Makes a request whose reply is a, a, b, a, b, a, b and so on, whatever the model is.

        a and b are the prompt's two tokens. A huge bias and an equally huge repetition penalty
        drown out the model's own logits for them, and leave them at 1003 and 1000. The frequency
        penalty then takes 2 off a token for each use, so every choice is won by a margin of 1.
        """
        a, b = self.prompt
        sampling |= {"repetition_penalty": _SHRINK, "frequency_penalty": 2.0}
        if request := self.make(note, logit_bias={a: 1, b: 1}, **sampling):
            # The bias is set after validation, which would clamp it to 100.
            request.sampling_params.logit_bias = {a: 1003 * _SHRINK, b: 1000 * _SHRINK}
        return request


def _top_logprobs(outputs: Any, index: int) -> list[float]:
    """Sorted values are the same whichever way a near tie between two tokens falls."""
    output = outputs.outputs[index]
    lists = getattr(output, "new_logprobs", None)
    if packed := getattr(outputs, "packed_logprobs", None):  # where later releases put them
        lists = packed.slice_request(index, len(output.new_token_ids))
    return [
        value for row in (lists.logprobs.tolist() if lists else ()) for value in sorted(row[1:])
    ]


async def resume(sender: Sender) -> None:
    """A resumed reply must match an uninterrupted one.

    That happens only if its earlier tokens count toward the penalties and `max_tokens`.
    """
    a, b = sender.prompt
    whole, cut = [a, a, b, a, b], 2
    requests = [
        sender.make_forced(notes.Note(tokens=so_far), max_tokens=len(whole))
        for so_far in ([], whole[:cut])
    ]
    if None in requests:
        return
    await sender.send(requests)
    replies = await sender.replies(requests)
    undisturbed, resumed = (replies[request.request_id].tokens for request in requests)
    if undisturbed != whole:
        log.info("resumption is checked only by its count, since this sampler cannot be forced")
    if len(resumed) != len(undisturbed) - cut:
        raise Broken(f"a resumed reply had {cut + len(resumed)} tokens, not {len(undisturbed)}")
    if undisturbed == whole and resumed != whole[cut:]:
        raise Broken("a resumed reply lost the penalties of its earlier tokens")


async def host_cache(sender: Sender) -> None:
    """A hit in the host cache must give logprobs as accurate as a hit in the device's cache."""
    length = max(FEWEST_TOKENS_ON_HOST, 2 * sender.config.cache_config.block_size) + 8
    quarter = sender.config.model_config.get_vocab_size() // 4
    prompt = [quarter + index * 7919 % (2 * quarter) for index in range(length)]
    salt = uuid.uuid4().hex
    requests = [sender.make(notes.Note(), prompt, salt, max_tokens=1) for _ in range(3)]
    if None in requests:
        raise Broken(f"the model refuses the prompt of {length} tokens that would check it")
    anew, from_device = [await sender.reply_with_logprobs(each) for each in requests[:2]]
    await sender.client.call_utility_async("tsvllm_evict_to_host")
    from_host = await sender.reply_with_logprobs(requests[2])
    await sender.client.call_utility_async("tsvllm_empty_host_cache")
    if not 0 < from_host.cached_tokens == from_device.cached_tokens:
        counts = f"{from_host.cached_tokens} tokens, and the device's {from_device.cached_tokens}"
        raise Broken(f"the host's cache gave back {counts}")
    if not from_host.distance_to(anew) <= from_device.distance_to(anew) + 0.02:
        raise Broken("a reply from the host's cache differed from one computed anew")


async def drafts(sender: Sender) -> None:
    """With speculative decoding, a repetitive reply must be the same, and take fewer steps.

    A request with a seed gets no draft tokens, so it serves as the baseline.
    """
    requests = [sender.make_forced(notes.Note(), max_tokens=24, seed=seed) for seed in (0, None)]
    if None in requests:
        raise Broken("the model refuses the request that would check them")
    plain, drafted = [await sender.reply_with_logprobs(each) for each in requests]
    if drafted.tokens != plain.tokens or not drafted.distance_to(plain) <= 0.25:
        raise Broken("a reply with drafts differed from one without")
    if drafted.steps >= plain.steps:
        raise Broken("no draft was accepted in a reply that repeats itself")


async def fair_share(sender: Sender) -> None:
    """With one slot in the engine, a key's only request must not wait for all of another's."""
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
