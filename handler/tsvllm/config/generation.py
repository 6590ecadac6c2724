"""Warns of the keys of `override_generation_config` that vLLM accepts and then does not read."""

from difflib import get_close_matches

_READ = (
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "skip_special_tokens", "attn_temperature_tuning"),
)
_MEANT = dict.fromkeys(("max_tokens", "max_completion_tokens", "max_length"), "max_new_tokens")


def unread_keys(overrides: object) -> list[str]:
    keys = map(str, overrides) if isinstance(overrides, dict) else ()
    return [
        f"override_generation_config: vLLM does not read '{key}'. {_advice(key)}"
        for key in keys
        if key not in _READ
    ]


def _advice(key: str) -> str:
    nearest = next(iter(get_close_matches(key, _READ, cutoff=0.75)), None)
    if meant := _MEANT.get(key, nearest):
        return f"Use '{meant}'."
    return "To give a request's field a default, put it under handler.defaults."
