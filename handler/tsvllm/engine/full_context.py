"""Rewords vLLM's refusals of a prompt that leaves no room, as the errors that agents compact on.

vLLM has no type for these refusals, and its routes catch them in different places. So they are
known by their words, which `tests/end_to_end/test_parity.py` holds for each release.
"""

import json
import re
from typing import Any

from tsvllm.errors import ModelError, RequestError, anthropic_body, openai_body

_MESSAGES = "/v1/messages"
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", _MESSAGES)
_MAXIMUM = "This model's maximum context length is"  # some agents know the error only by this
_PROMPT_ALONE = "prompt is too long:"
_WITH_OUTPUT = "input length and `max_tokens` exceed context limit:"
# Each of these errors begins in one of these ways, and holds only counts after that.
BEGINNINGS = tuple(f"{words} " for words in (_MAXIMUM, _PROMPT_ALONE, _WITH_OUTPUT))
_TOO_LONG = re.compile(
    rf"{_MAXIMUM} (.*requested (?P<output>\d+) output)?"
    r"(.*contains (at least )?(?P<counted>\d+) input tokens)?"
    r"|(Input length \(|The engine prompt length )(?P<length>\d+)"
)
# A prompt that fills the context exactly gets the same words as a request for no tokens.
_NO_OUTPUT = "max_tokens must be at least 1, got 0"
_ASKS_FOR_NO_OUTPUT = re.compile(rb'"max_(completion_)?tokens"\s*:\s*"?0')


def reword(error: bytes, path: str, request: bytes, app: Any) -> bytes:
    """Takes the body of a 400 from vLLM's `app`, and gives the body that the client is to get."""
    if path not in _ROUTES:
        return error
    message = str(ModelError(error, 400, {}).message)
    context = app.state.engine_client.model_config.max_model_len
    if found := _TOO_LONG.match(message):
        prompt = int(found["counted"] or found["length"] or context + 1)
        output = int(found["output"] or 0)
    elif message.startswith(_NO_OUTPUT) and not _ASKS_FOR_NO_OUTPUT.search(request):
        prompt, output = context, 0
    else:
        return error
    if path == _MESSAGES:
        if prompt < context and output:
            message = f"{_WITH_OUTPUT} {prompt} + {output} > "
            message += f"{context}, decrease input length or `max_tokens` and try again"
        else:
            message = f"{_PROMPT_ALONE} {prompt} tokens > {min(context, prompt - 1)} maximum"
        return json.dumps(anthropic_body(RequestError(message))).encode()
    if not message.startswith(_MAXIMUM):
        message = f"{_MAXIMUM} {context} tokens. However, your prompt contains {prompt} input "
        message += "tokens, which leaves no room for a reply. Please shorten it."
    body = openai_body(RequestError(message))
    body["error"] |= {"type": "invalid_request_error", "code": "context_length_exceeded"}
    return json.dumps(body).encode()
