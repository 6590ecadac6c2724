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
        while blobs := self._list():
            # The job's id, and then its headers with no mark in between.
            texts = [each.decode(errors="replace") for each in blobs]
            if len(texts) % 2 != 1 or len(fields := self._list()) % 3:
                raise WireError("a list ends inside an item")
            parameters = [
                Parameter(name.decode(errors="replace"), kind.decode(errors="replace"), value)
                for name, kind, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True)
            ]
            headers = dict(zip(texts[1::2], texts[2::2], strict=True))
            jobs.append(Job(texts[0], headers, parameters))
        return jobs

    def _list(self) -> list[bytes]:
        """The blobs up to the next end mark."""
        data, at, end = self._data, self._at, len(self._data)
        blobs: list[bytes] = []
        while at + 4 <= end:
            (size,) = INT.unpack_from(data, at)
            at += 4
            if size == -1:
                self._at = at
                return blobs
            if size < 0:
                raise WireError(f"a length of {size}")
            at += size
            if at <= end:
                blobs.append(data[at - size : at])
        self._missing = at + 4 - end
        raise _Short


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
