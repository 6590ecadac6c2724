"""Keeps each stored Response to the key that made it, and to that key's team."""

import uuid
from typing import Any

from cachetools import LRUCache

from tsvllm.engine.app import App
from tsvllm.engine.requests.owner import Owner
from tsvllm.errors import RequestError
from tsvllm.worker.pipeline import routes
from tsvllm.worker.pipeline.call import Call

_STORE_IS_OFF = (
    "Responses are not stored. To use previous_response_id, start the server with "
    "VLLM_ENABLE_RESPONSES_API_STORE=1."
)


class StoredResponses:
    def __init__(self) -> None:
        # The key and the scope that made each. vLLM never drops a Response, so neither does this.
        self._makers: dict[str, tuple[str, str]] = {}

    def check(self, call: Call, app: App) -> None:
        """Raises for another key's Response, as vLLM does for one that does not exist."""
        payload = call.payload if isinstance(call.payload, dict) else {}
        wanted = _wanted(call, payload)
        responses = getattr(app.fastapi.state, "openai_serving_responses", None)
        if not getattr(responses, "enable_store", False):
            if "previous_response_id" in payload and wanted:
                raise RequestError(f"{_not_found(wanted)} {_STORE_IS_OFF}", 404)
            return
        own = call.owner.key, call.owner.cache_scope
        if wanted and not _is_for(self._makers.get(str(wanted), own), call.owner):
            raise RequestError(_not_found(wanted), 404)
        if call.owner.key and payload and call.path == "/v1/responses":
            if "request_id" not in payload:  # it becomes the Response's id
                payload["request_id"] = f"resp_{uuid.uuid4().hex}"
                call.is_edited = True
            if not _is_for(self._makers.setdefault(str(payload["request_id"]), own), call.owner):
                raise RequestError("Another key has used this request_id. Choose a new one.", 409)


class RemoteResponses:
    """All our keys are one account at a remote server, so an id that we do not know is refused."""

    def __init__(self) -> None:
        self._makers: LRUCache[str, tuple[str, str]] = LRUCache(100_000)

    def check(self, call: Call) -> None:
        if not call.path.startswith("/v1/responses"):
            return
        payload = call.payload if isinstance(call.payload, dict) else {}
        # The first would run on uncounted. With the second, vLLM lets a client choose the id.
        if field := next(filter(payload.get, ("background", "request_id")), None):
            raise RequestError(f"A remote model does not take '{field}'.")
        items = payload["input"] if isinstance(payload.get("input"), list) else []
        ids = [item.get("id") for item in items if isinstance(item, dict) and _is_reference(item)]
        for wanted in filter(None, [_wanted(call, payload), payload.get("conversation"), *ids]):
            if not ((maker := self._makers.get(str(wanted))) and _is_for(maker, call.owner)):
                raise RequestError(_not_found(wanted), 404)

    def note(self, response: dict[str, Any], owner: Owner) -> None:
        """Notes who made a Response, and the items of its output."""
        for each in (response, *(response.get("output") or ())):
            if "id" in each:
                self._makers.setdefault(each["id"], (owner.key, owner.cache_scope))


def _is_reference(item: dict[str, Any]) -> bool:
    """Whether the server would fill in this item of an input from what it has stored."""
    is_bare = not (item.get("content") or item.get("encrypted_content"))
    return item.get("type") == "item_reference" or (
        is_bare and item.get("type") in (None, "reasoning")
    )


def _wanted(call: Call, payload: dict[str, Any]) -> Any:
    is_in_path = call.route in (routes.STORED_RESPONSE, routes.CANCEL_RESPONSE)
    return call.path.split("/")[3] if is_in_path else payload.get("previous_response_id")


def _is_for(maker: tuple[str, str], owner: Owner) -> bool:
    """The key's name is compared as well as its scope, since a rotated key gets a new scope."""
    return maker[0] == owner.key or maker[1] == owner.cache_scope


def _not_found(response_id: object) -> str:
    return f"Response with id '{str(response_id)[:200]}' not found."
