"""Fills in the fields that a request leaves out, from a preset or from the model's defaults."""

import copy
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.requests.owner import OWNER

# One limit, as the routes spell it.
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# Each entry of these is a setting of its own. Any other object, such as a schema, is one value.
_MERGED_FIELDS = ("chat_template_kwargs", "vllm_xargs")


def fields_for(config: Config, model: object) -> dict[str, Any]:
    if model in (None, "", *config.served_names):
        return config.defaults
    return config.presets.get(model, {}) if isinstance(model, str) else {}


def fill_in(payload: dict[str, Any], fields: dict[str, Any], path: str) -> None:
    """A null counts as left out: that is how several clients send what nobody has set."""
    for name, value in copy.deepcopy(fields).items():
        own = payload.get(name)
        if name in _LENGTH_FIELDS:
            if all(payload.get(each) is None for each in _LENGTH_FIELDS):
                payload["max_output_tokens" if path == "/v1/responses" else "max_tokens"] = value
        elif own is None:
            payload[name] = value
        elif name in _MERGED_FIELDS and isinstance(own, dict) and isinstance(value, dict):
            payload[name] = value | own


def name_replies(models: Any) -> None:
    """vLLM takes a preset for an alias, and would give the model's first name in its reply."""
    usual_name = models.model_name

    def model_name(*args: Any, **kwargs: Any) -> str:
        owner = OWNER.get()
        return owner.preset if owner and owner.preset else usual_name(*args, **kwargs)

    models.model_name = model_name
