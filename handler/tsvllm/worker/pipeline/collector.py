"""Takes the model's reply in place of the client, so that a hook can read it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping


class Collector:
    def __init__(self) -> None:
        self.ended = False
        self.status = 0
        self.content_type = ""
        self.headers: dict[str, str] = {}
        self.body = b""
        self._pieces: deque[bytes] = deque()
        self._error: BaseException | None = None
        self._news: asyncio.Future[None] | None = None

    def start(self, status: int, content_type: str, headers: Mapping[str, str]) -> None:
        self.status, self.content_type, self.headers = status, content_type, dict(headers)

    def write(self, data: bytes, last: bool = False) -> None:
        if not self.ended:
            self.ended = last
            self._pieces.append(data)
            self._wake_reader()

    def whole(self, status: int, content_type: str, body: bytes) -> None:
        self.start(status, content_type, {})
        self.write(body, last=True)

    def fail(self, error: BaseException) -> None:
        if not self.ended:
            self.ended, self._error = True, error
            self._wake_reader()

    def event_writer(self) -> Callable[[bytes], None]:
        return self.write

    def task_ended(self, task: "asyncio.Future[None]") -> None:
        error = None if task.cancelled() else task.exception()
        self.fail(error or RuntimeError("the request ended with no reply"))

    async def wait_for_head(self) -> None:
        await self._has_more()

    async def read_all(self) -> bytes:
        pieces = []
        while await self._has_more():
            pieces.append(self._pieces.popleft())
        self.body = b"".join(pieces)
        return self.body

    async def lines(self) -> AsyncIterator[bytes]:
        partial = b""
        while await self._has_more():
            *whole, partial = (partial + self._pieces.popleft()).split(b"\n")
            for line in whole:
                yield line

    async def _has_more(self) -> bool:
        while not self._pieces and not self.ended:
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        if not self._pieces and self._error:
            raise self._error
        return bool(self._pieces)

    def _wake_reader(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)
