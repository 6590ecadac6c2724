"""The forms of a stream's events, cut from a short stream that vLLM writes for the purpose."""

import re
from dataclasses import dataclass, replace

from tsvllm.engine.cache import Cache
from tsvllm.engine.fast_path.endpoints import Endpoint, Job, replay

_VALUE = re.compile(
    rb'"(id|created|finish_reason|stop_reason|text|delta|kv_transfer_params'
    rb'|(?:prompt|completion|total|cached|created_cache|reasoning)_tokens)":'
    rb'(?:"\?"|\d+|\{"\?":0\}|\{"content":"\?"\})'
)


@dataclass(frozen=True, slots=True)
class Forms:
    """Each has a `%(name)b` or `%(name)d` where a value goes."""

    opening: bytes
    """A chat's event that names the role."""
    token: bytes
    closing: bytes
    """The last token, the usage if it was asked for, and `[DONE]`."""


class FormCache:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._forms: Cache[Forms] = Cache(1024**2)

    async def get(self, job: Job) -> Forms:
        options = job.request.stream_options
        key = (job.model_name, options and options.include_usage, *job.media_tokens.items())
        if (forms := self._forms.get(key)) is None:
            forms = await _cut_forms(self._endpoint, job)
            self._forms.put(key, forms, len(forms.opening + forms.token + forms.closing))
        return forms


async def _cut_forms(endpoint: Endpoint, job: Job) -> Forms:
    from vllm.outputs import CompletionOutput, RequestOutput

    def result(end: str | None) -> object:
        output = CompletionOutput(0, "?", [0], None, None, finish_reason=end, stop_reason=end)
        return RequestOutput(
            *("?", None, [0], None, [output], bool(end)),
            kv_transfer_params={"?": 0} if end else None,
            num_cached_tokens=1,
            num_cache_creation_tokens=1,
        )

    stream = endpoint.events(replace(job, id="?"), replay(result(None), result("?")))
    events = [_VALUE.sub(_slot, event.encode().replace(b"%", b"%%")) async for event in stream]
    token, _ = (at for at, event in enumerate(events) if b"%(delta)b" in event)
    return Forms(b"".join(events[:token]), events[token], b"".join(events[token + 1 :]))


def _slot(value: re.Match[bytes]) -> bytes:
    field = value[1]
    kind = b"d" if value[0][-1:].isdigit() else b"b"
    return b'"%b":%%(%b)%b' % (field, b"delta" if field == b"text" else field, kind)
