"""TorchServe 0.12.0's socket format: requests in, predictions out. No I/O."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

INT = struct.Struct(">i")
_END = INT.pack(-1)
_OK = INT.pack(200)
# The front end parses a frame again from its start whenever more of it arrives.
FRAME_BYTES = 64 * 1024


class Parameter(NamedTuple):
    name: str
    content_type: str
    value: bytes


class Job(NamedTuple):
    id: str
    headers: dict[str, str]
    parameters: list[Parameter]


class WireError(Exception):
    """The two sides no longer agree where a frame starts."""


class _Short(Exception):
    pass


class Decoder:
    """Turns the socket's bytes, cut anywhere, into jobs."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._missing = 0
        self._data = b""
        self._at = 0

    def feed(self, data: bytes) -> list[Job]:
        self._pieces.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return []
        self._data, self._at = b"".join(self._pieces), 0
        jobs: list[Job] = []
        start = 0
        try:
            while start < len(self._data):
                jobs += self._frame()
                start = self._at
        except _Short:
            pass
        self._pieces = [self._data[start:]] if start < len(self._data) else []
        self._data = b""
        return jobs

    def _frame(self) -> list[Job]:
        if self._data[self._at] != ord("I"):
            raise WireError(f"unknown command {self._data[self._at : self._at + 1]!r}")
        self._at += 1
        jobs = []
        while (job_id := self._blob_or_end()) is not None:
            job = Job(_text(job_id), {}, [])
            while (name := self._blob_or_end()) is not None:
                job.headers[_text(name)] = _text(self._blob())
            while (name := self._blob_or_end()) is not None:
                job.parameters.append(Parameter(_text(name), _text(self._blob()), self._blob()))
            jobs.append(job)
        return jobs

    def _blob_or_end(self) -> bytes | None:
        data, start = self._data, self._at + 4
        size = INT.unpack_from(data, self._at)[0] if start <= len(data) else 0
        if size < -1:
            raise WireError(f"a length of {size}")
        self._at = start + max(size, 0)
        if self._at > len(data):
            self._missing = self._at - len(data)
            raise _Short
        return None if size < 0 else data[start : self._at]

    def _blob(self) -> bytes:
        if (value := self._blob_or_end()) is None:
            raise WireError("a list ends inside an item")
        return value


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def blob(data: bytes) -> bytes:
    return INT.pack(len(data)) + data


def prediction_head(
    job_id: str,
    headers: Mapping[str, str],
    status: int = 200,
    content_type: str = "",
    phrase: str = "",
) -> bytes:
    """All of a prediction but its body, which follows as a blob."""
    fields = [blob(job_id.encode()), blob(content_type.encode()), INT.pack(status)]
    fields += [blob(phrase.encode()), INT.pack(len(headers))]
    fields += [blob(text.encode()) for header in headers.items() for text in header]
    return b"".join(fields)


def frame(predictions: Iterable[bytes], message: str = "") -> bytes:
    """The code is always 200: any other would fail every open job."""
    return b"".join((_OK, blob(message.encode()), *predictions, _END))


def frames(predictions: list[bytes]) -> Iterator[bytes]:
    start = size = 0
    for index, prediction in enumerate(predictions):
        if size >= FRAME_BYTES:
            yield frame(predictions[start:index])
            start, size = index, 0
        size += len(prediction)
    if size:
        yield frame(predictions[start:])
