"""Keeps each stored Response to the key that made it."""

import re
import uuid

from tsvllm.engine.app import App
from tsvllm.errors import RequestError
from tsvllm.worker.pipeline import routes
from tsvllm.worker.pipeline.call import Call
from tsvllm.worker.pipeline.reply import dumps

_STORE_IS_OFF = (
    "Responses are not stored. To use previous_response_id, start the server with "
    "VLLM_ENABLE_RESPONSES_API_STORE=1."
)


class StoredResponses:
    def __init__(self) -> None:
        # It grows only while vLLM stores the Responses themselves, which it never drops either.
        self._makers: dict[str, str] = {}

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
        key = call.owner.key
        # The keys of VLLM_API_KEY may do everything.
        is_unnamed = re.fullmatch(r"api-key-\d+", key)
        if wanted and not is_unnamed and self._makers.get(str(wanted), key) != key:
            raise RequestError(_not_found(wanted), 404)
        if key and payload and call.path == "/v1/responses":
            if "request_id" not in payload:  # it becomes the Response's id
                payload["request_id"] = f"resp_{uuid.uuid4().hex}"
                call.body = dumps(payload)
            if self._makers.setdefault(str(payload["request_id"]), key) != key:
                raise RequestError("Another key has used this request_id. Choose a new one.", 409)


def _not_found(response_id: object) -> str:
    return f"Response with id '{str(response_id)[:200]}' not found."
