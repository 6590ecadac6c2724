"""Calls a remote server. Its key is used here alone, and is taken out of all that comes back."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cached_property
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from tsvllm.config.schema import Remote
from tsvllm.engine.exchange import JSON
from tsvllm.errors import ModelError, RequestError
from tsvllm.redaction import HIDDEN
from tsvllm.worker.pipeline.call import Call

_CONNECT_TIMEOUT_S = 10
# These choose the form of a request. No other header of a client's goes on.
_HEADERS_OUT = ("anthropic-version", "anthropic-beta")
# OpenAI's and Anthropic's clients decide by these whether and when to retry. We never retry.
_HEADERS_BACK = ("retry-after", "retry-after-ms", "x-should-retry")
_HOLDS_ERROR = re.compile(rb'"error"(?!:\s*null)')


class RemoteServer:
    def __init__(self, remote: Remote, key: str) -> None:
        self._remote = remote
        self._key = key
        url = urlsplit(remote.url.rstrip("/"))
        self._url = url._replace(path=url.path or "/v1").geturl()
        self._proxy = None if proxy_bypass(url.netloc) else getproxies().get(url.scheme)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """It is made inside the event loop. It keeps no cookies, which all keys would share."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_S),
            proxy=self._proxy,
        )

    @asynccontextmanager
    async def ask(self, call: Call, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        """Gives a successful response. To leave before its end closes the connection."""
        headers = {"content-type": JSON} | (
            {"authorization": f"Bearer {self._key}"} if self._key else {}
        )
        if call.path.startswith("/v1/messages"):
            # Servers of this API differ in where they look for the key.
            headers |= {"anthropic-version": "2023-06-01"} | (
                {"x-api-key": self._key} if self._key else {}
            )
            headers |= {name: call.headers[name] for name in _HEADERS_OUT if name in call.headers}
        url = self._url + call.path.removeprefix("/v1")
        try:
            async with self._session.request(
                call.method, url, data=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status >= 300:
                    raise self.error(response.status, await response.read(), response.headers)
                yield response
        except aiohttp.ClientResponseError as error:  # its own text has the request's URL or proxy
            raise self.fault(f"did not answer: {error.message}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise self.fault(f"did not answer: {str(error) or type(error).__name__}") from None

    def error(self, status: int, body: bytes, headers: Mapping[str, str]) -> RequestError:
        """What the client gets for an error of the server's."""
        if status in (401, 403):
            # The client would take it for a fault of its own key, and it may quote a part of ours.
            advice = f"Its admin should check {self._remote.api_key_env or 'api_key_env'}."
            return self.fault(f"refused our key with {status}. {advice}", will_last=True)
        if not 400 <= status <= 599:
            return self.fault(f"answered {status}; no redirect is followed.", will_last=True)
        kept = {name: self._hide(headers[name]) for name in _HEADERS_BACK if name in headers}
        text = self._hide(body.decode(errors="replace"))
        error: RequestError = ModelError(text.replace("\n", " ").encode(), status, kept)
        if not text.lstrip().startswith("{"):  # such as the page of a proxy in front of it
            error = RequestError(f"The remote server said: {text[:300]}", status, headers=kept)
        error.is_unavailable = status in (402, 408, 429) or status >= 500
        return error

    def fault(self, what: str, will_last: bool = False) -> RequestError:
        problem = self._hide(f"The remote server of {self._remote.name} {what}")
        error = RequestError(problem, 502, headers={"x-should-retry": "false"} if will_last else {})
        error.is_unavailable = True
        return error

    def without_key(self, data: bytes) -> str:
        """Only errors are searched, since a key such as "none" is also a word that a model says."""
        text = data.decode(errors="replace")
        return self._hide(text) if _HOLDS_ERROR.search(data) else text

    def _hide(self, text: str) -> str:
        return text.replace(self._key, HIDDEN) if self._key else text
