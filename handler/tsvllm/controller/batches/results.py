"""A batch's output and error files. They are also the only record of which requests are done.

A result is one appended line, so after a crash it is either whole or its request runs again.
"""

import secrets
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from tsvllm.controller.batches.records import MESSAGES, Batch, Outcome, Tally
from tsvllm.controller.models.messages import Answer
from tsvllm.errors import ModelError, RequestError, anthropic_body, openai_body
from tsvllm.reply_usage import ReplyUsage

_NOT_RUN = {
    "canceled": {"code": "batch_cancelled", "message": "The batch was cancelled before this ran."},
    "expired": {"code": "batch_expired", "message": "The batch expired before this ran."},
}


class _Reply(Struct):
    usage: ReplyUsage | None = None
    model: Any = ""


class _Part(Struct):
    """A line's `response`, `error` or `result`."""

    body: msgspec.Raw = field(default_factory=msgspec.Raw)
    message: msgspec.Raw = field(default_factory=msgspec.Raw)
    status_code: int = 0
    code: str = ""
    type: Outcome | None = None


class _Written(Struct):
    custom_id: str
    response: _Part | None = None
    error: _Part | None = None
    result: _Part | None = None


class Results:
    """Every method blocks, and only one may run at a time."""

    def __init__(self, batch: Batch, output: Path, errors: Path) -> None:
        self._batch = batch
        self._output, self._errors = output, errors

    def recover(self) -> frozenset[str]:
        """Cuts off what a crash left unfinished, counts the rest, and returns its custom_ids."""
        done, tally = [], Tally()
        for path in filter(Path.exists, (self._output, self._errors)):
            with path.open("r+b") as file:
                whole = 0
                for text in file:
                    try:
                        written = msgspec.json.decode(text, type=_Written)
                    except msgspec.DecodeError:
                        break
                    if not text.endswith(b"\n"):
                        break
                    whole += len(text)
                    done.append(written.custom_id)
                    _count(tally, *_outcome_of(written))
                file.truncate(whole)
        self._batch.tally = tally
        return frozenset(done)

    def add(self, custom_id: str, request_id: str, answer: Answer) -> list[int] | None:
        """Returns what to charge: prompt, cached and output tokens, and one request."""
        status, body = self._as_json(answer)
        outcome: Outcome = "succeeded" if status < 400 else "errored"
        if self._batch.endpoint == MESSAGES:
            result: dict[str, Any] = {"type": outcome, "message": body}
            if status >= 400:  # vLLM words some of its errors on this route as OpenAI would
                error = RequestError(ModelError(bytes(body), status, {}).message, status)
                result = {"type": outcome, "error": anthropic_body(error)}
            self._append(custom_id, outcome, {"result": result})
        else:
            response = {"status_code": status, "request_id": request_id, "body": body}
            self._append(custom_id, outcome, {"response": response, "error": None})
        tokens = _count(self._batch.tally, outcome, body)
        return [*tokens, 1] if outcome == "succeeded" else None

    def add_not_run(self, custom_id: str, outcome: Outcome) -> None:
        if self._batch.endpoint == MESSAGES:
            self._append(custom_id, outcome, {"result": {"type": outcome}})
        else:
            self._append(custom_id, outcome, {"response": None, "error": _NOT_RUN[outcome]})
        _count(self._batch.tally, outcome, msgspec.Raw())

    def _as_json(self, answer: Answer) -> tuple[int, msgspec.Raw]:
        """The body on one line. A hook or a middleware may have sent anything."""
        try:
            answer.body.decode()
            return answer.status, msgspec.Raw(msgspec.json.format(answer.body, indent=-1))
        except (UnicodeError, msgspec.DecodeError, RecursionError):
            text = answer.body[:1000].decode(errors="replace")
            status = answer.status if 400 <= answer.status < 600 else 502
            error = RequestError(f"The reply is not JSON: {text}", status)
            word = anthropic_body if self._batch.endpoint == MESSAGES else openai_body
            return status, msgspec.Raw(msgspec.json.encode(word(error)))

    def _append(self, custom_id: str, outcome: Outcome, fields: dict[str, Any]) -> None:
        line = {"custom_id": custom_id, **fields}
        if self._batch.endpoint != MESSAGES:
            line = {"id": f"batch_req_{secrets.token_hex(12)}", **line}
        left = memoryview(msgspec.json.encode(line) + b"\n")
        with (self._output if outcome == "succeeded" else self._errors).open("ab", 0) as file:
            before = file.tell()
            try:
                while left:
                    left = left[file.write(left) :]
            except OSError:
                file.truncate(before)
                raise


def _outcome_of(written: _Written) -> tuple[Outcome, msgspec.Raw]:
    if written.result and written.result.type:
        return written.result.type, written.result.message
    if written.response:
        return (
            "succeeded" if written.response.status_code < 400 else "errored",
            written.response.body,
        )
    has_expired = written.error and written.error.code == _NOT_RUN["expired"]["code"]
    return "expired" if has_expired else "canceled", msgspec.Raw()


def model_in(answer: Answer) -> str:
    return str(_read_reply(answer.body).model or "")


def _read_reply(body: bytes | msgspec.Raw) -> _Reply:
    try:
        return msgspec.json.decode(body, type=_Reply)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _Reply()


def _count(tally: Tally, outcome: Outcome, body: msgspec.Raw) -> tuple[int, int, int]:
    """Adds one result to the tally, and returns its prompt, cached and output tokens."""
    # A new dictionary, since the event loop may be reading the old one.
    tally.outcomes = tally.outcomes | {outcome: tally.outcomes.get(outcome, 0) + 1}
    usage = _read_reply(body).usage or ReplyUsage()
    prompt, cached, output = usage.tokens()
    tally.input_tokens += prompt
    tally.cached_tokens += cached
    tally.output_tokens += output
    tally.reasoning_tokens += usage.reasoning_tokens()
    return prompt, cached, output
