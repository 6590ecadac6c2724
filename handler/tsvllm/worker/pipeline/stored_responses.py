"""Keeps each stored Response to the key that made it, and to that key's team."""

import uuid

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
        wanted = payload.get("previous_response_id")
        if call.route in (routes.STORED_RESPONSE, routes.CANCEL_RESPONSE):
            wanted = call.path.split("/")[3]
        responses = getattr(app.fastapi.state, "openai_serving_responses", None)
        if not getattr(responses, "enable_store", False):
            if "previous_response_id" in payload and wanted:
                raise RequestError(f"{_not_found(wanted)} {_STORE_IS_OFF}", 404)
            return
        if wanted and not self._is_for(str(wanted), call.owner):
            raise RequestError(_not_found(wanted), 404)
        if call.owner.key and payload and call.path == "/v1/responses":
            if "request_id" not in payload:  # it becomes the Response's id
                payload["request_id"] = f"resp_{uuid.uuid4().hex}"
                call.is_edited = True
            if not self._is_for(new := str(payload["request_id"]), call.owner):
                raise RequestError("Another key has used this request_id. Choose a new one.", 409)
            self._makers[new] = call.owner.key, call.owner.cache_scope

    def _is_for(self, response_id: str, owner: Owner) -> bool:
        """Whether this caller may read the Response.

        The key's name is compared as well as its scope, since a rotated key gets a new scope.
        """
        key, scope = self._makers.get(response_id, (owner.key, ""))
        return key == owner.key or scope == owner.cache_scope


def _not_found(response_id: object) -> str:
    return f"Response with id '{str(response_id)[:200]}' not found."
