"""One job's reply, in the form that its caller needs. Whatever happens, it ends exactly once."""

import json
import re
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from tsvllm.engine.exchange import EVENT_STREAM, JSON, Outgoing
from tsvllm.errors import ModelError, RequestError, openai_body
from tsvllm.protocol import CLIENT_LEFT, Header
from tsvllm.worker.torchserve.wire import INT, blob, prediction_head

# TorchServe kills a worker that sends one blob over max_response_size, by default this.
MAX_BLOB_BYTES = 6_553_500
CHUNK_BYTES = 1024 * 1024
_MORE = {"ts_stream_next": "true"}
_LAST = {"ts_stream_next": "false"}
# No blank line follows: some clients would take it for an event, and fail to parse that.
_COMMENT = b": waiting for the model\n"
_NOT_OURS_TO_SET = {"content-length", "transfer-encoding", "connection", "ts_stream_next"}
_HEADER_NAME = re.compile(r"[a-z0-9_-]+")
_UNPRINTABLE = re.compile(r"[^ -~]")
_ERROR_EVENT = re.compile(
    rb'^(?:event: (?:error|response\.failed)\r?\ndata: ?|data: ?(?=\{"error": ?[{"]))(.*)', re.M
)
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def dumps(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


# Turns whatever ended a request into what its client may see.
Explain = Callable[[BaseException], RequestError]


class Reply(Outgoing):
    """For an HTTP client behind our plugin. The subclasses serve TorchServe's other callers."""

    _more: Mapping[str, str] = {}

    def __init__(
        self,
        job_id: str,
        send: Callable[[bytes], None],
        explain: Explain,
        on_end: Callable[[], None],
    ) -> None:
        self.job_id = job_id
        self.send = send
        self.status = 0
        self.ended = False
        self.error: RequestError | None = None  # the first that the client was sent
        self.error_body: Callable[[RequestError], object] = openai_body
        self.error_event = b""
        self.has_begun = False
        self._explain, self._on_end = explain, on_end
        self._content_type = ""
        self._headers: dict[str, str] = {}

    def start(self, status: int, content_type: str, headers: Mapping[str, str]) -> None:
        if self.ended:
            return
        self.status = status
        self._content_type = _UNPRINTABLE.sub("?", content_type)
        # One illegal header would kill the worker.
        self._headers = {
            name.lower(): _UNPRINTABLE.sub("?", str(value))
            for name, value in headers.items()
            if _HEADER_NAME.fullmatch(name.lower()) and name.lower() not in _NOT_OURS_TO_SET
        }

    def write(self, data: bytes, last: bool = False) -> None:
        if not self.ended:
            self.error = self.error or self._error_in(data)
            if last:
                self._end()
            self._deliver(data, last)

    def _error_in(self, data: bytes) -> ModelError | None:
        if 400 <= self.status < 600:
            return ModelError(data, self.status, {})
        is_suspect = self._content_type.startswith(EVENT_STREAM) and b'"error"' in data
        if not (is_suspect and (event := _ERROR_EVENT.search(data))):
            return None
        code = re.search(rb'"code": ?([45]\d\d)\b', event[1])
        return ModelError(event[1], int(code[1]) if code else 500, {})

    def keep_alive(self) -> None:
        """Sends a stream a comment, so that no proxy closes it while it waits."""
        if self.has_begun:
            self.write(_COMMENT if self._content_type.startswith(EVENT_STREAM) else b"")
        elif not self.ended:  # the plugin then sends HTTP headers before the status is known
            head = prediction_head(self.job_id, {Header.KEEP_ALIVE: "true"}, 200, EVENT_STREAM)
            self.send(head + blob(_COMMENT))

    def fail(self, error: BaseException) -> None:
        """An error reply, or the stream's last event. No `[DONE]` follows: it was not done."""
        if self.ended:
            return
        error = self._explain(error)
        self.error = self.error or error
        body = error.body if isinstance(error, ModelError) else dumps(self.error_body(error))
        if not self.has_begun:
            self.start(error.status, JSON, error.headers)
            if error.is_unavailable and type(self) is Reply:  # TorchServe would die of this header
                self._headers[Header.UNAVAILABLE] = "true"
        elif self._content_type.startswith(EVENT_STREAM):
            body = self.error_event + b"data: " + body + b"\n\n"
        else:
            self._headers, body = {Header.CUT_SHORT: "true"}, b""
        self.status = error.status
        self._end()
        self._deliver(body, True)

    def abandon(self) -> None:
        """The client left, and the plugin has dropped the job already."""
        if not self.ended:
            self.status = CLIENT_LEFT
            self._end()

    def _end(self) -> None:
        if not self.ended:
            self.ended = True
            self._on_end()
            del self._explain, self._on_end  # they refer to the call, which refers to this reply

    def event_writer(self) -> Callable[[bytes], None]:
        head, send, pack = prediction_head(self.job_id, self._more), self.send, INT.pack

        def write(event: bytes) -> None:
            if not self.ended:
                send(head + pack(len(event)) + event)

        return write

    def _deliver(self, data: bytes, last: bool) -> None:
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            final = last and start + CHUNK_BYTES >= len(data)
            self._predict(data[start : start + CHUNK_BYTES], _LAST if final else self._more)

    def _predict(self, data: bytes, marks: Mapping[str, str]) -> None:
        headers = {**self._headers, **marks}
        if self.has_begun:
            head = prediction_head(self.job_id, headers)
        else:
            phrase = _PHRASES.get(self.status, "Error")
            head = prediction_head(self.job_id, headers, self.status, self._content_type, phrase)
            self.has_begun, self._headers = True, {}
        self.send(head + blob(data))


class StockReply(Reply):
    """For an HTTP client of TorchServe's own routes."""

    _more = _MORE

    def keep_alive(self) -> None:
        if not self.has_begun:
            super().start(200, EVENT_STREAM, {})
        self.write(_COMMENT)

    def start(self, status: int, content_type: str, headers: Mapping[str, str]) -> None:
        if self.has_begun:
            self.status = status  # the headers went out with a keep-alive comment
        else:
            super().start(status, content_type, headers)

    def write(self, data: bytes, last: bool = False) -> None:
        if self.has_begun and self.status >= 400 and self._content_type.startswith(EVENT_STREAM):
            self.fail(ModelError(data, self.status, {}))
        else:
            super().write(data, last)

    def _deliver(self, data: bytes, last: bool) -> None:
        if self.has_begun:
            super()._deliver(data, last)
        elif self.status >= 400:
            # The connection closes after the first write, so that write is the whole reply.
            self._end()
            self._predict(self._one_blob(data), {})
            self._predict(b"", _LAST)
        else:
            super()._deliver(data, False)  # TorchServe sends no headers for a lone last chunk
            if last:
                self._predict(b"", _LAST)

    def _one_blob(self, data: bytes) -> bytes:
        if len(data) <= MAX_BLOB_BYTES:
            return data
        start = data[:2000].decode(errors="ignore")
        return dumps(self.error_body(RequestError(f"{start}...", self.status)))


class GrpcStreamReply(Reply):
    """For StreamPredictions, which only the plugin can tell from Predictions."""

    _more = _MORE

    def keep_alive(self) -> None:
        """gRPC has pings of its own."""


class SingleReply(StockReply):
    """For gRPC and `describe`, where a reply in several parts would kill the worker."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._parts: list[bytes] = []

    def event_writer(self) -> Callable[[bytes], None]:
        return self.write

    def keep_alive(self) -> None:
        """Nothing goes out before the end."""

    def fail(self, error: BaseException) -> None:
        self._parts.clear()
        super().fail(error)

    def _deliver(self, data: bytes, last: bool) -> None:
        self._parts.append(data)
        if not last:
            return
        body = b"".join(self._parts)
        if len(body) > MAX_BLOB_BYTES and self.status < 400:
            problem = f"A gRPC reply holds at most {MAX_BLOB_BYTES} bytes. Use HTTP for this one."
            self.error = RequestError(problem, 413)
            self.status, body = 413, dumps(self.error_body(self.error))
        self._predict(self._one_blob(body), _LAST)
