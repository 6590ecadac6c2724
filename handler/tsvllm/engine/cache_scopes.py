"""Keeps each key's caches to itself, or to its team.

Every cache finds its entries by a name, and the request's scope goes into that name. For the KV
cache, on the GPU or the host, the name begins with the request's cache salt. For vLLM's caches of
processed and of encoded media, it is the item's hash or the `uuid` that the client gave it.
"""

import hashlib
from contextvars import copy_context
from functools import partial
from typing import Any

from tsvllm.engine.requests.owner import OWNER

_MARK = "tsvllm-"
_LONGEST_NAME = 64  # with the scope, this stays within the 128 characters that KV connectors take


def scoped(name: str | None) -> str | None:
    """The name within the present request's scope. A name that is in it already stays as it is."""
    owner, text = OWNER.get(), name or ""
    scope = owner.cache_scope if owner else ""
    prefix = f"{_MARK}{scope}-"
    # With no scope, names stay as vLLM has them, unless one would pass for another scope's.
    if text.startswith(prefix) or not (scope or text.startswith(_MARK)):
        return name
    if len(text) > _LONGEST_NAME:
        text = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return prefix + text


def scope_request(request: Any) -> None:
    """Puts the scope into the cache salt and the media hashes of vLLM's EngineCoreRequest."""
    request.cache_salt = scoped(request.cache_salt)
    for item in request.mm_features or ():  # on /inference/v1/generate, the client names these
        item.identifier, item.mm_hash = scoped(item.identifier), scoped(item.mm_hash)


def scope_media(renderer: Any) -> None:
    """vLLM looks an item up in its processor's cache before it makes the engine's request."""
    from vllm.multimodal.processing.inputs import ProcessorInputs

    get_hashes = ProcessorInputs.get_mm_hashes

    def get_scoped_hashes(*args: Any, **kwargs: Any) -> dict[str, list[str | None]]:
        hashes = get_hashes(*args, **kwargs)
        return {modality: list(map(scoped, names)) for modality, names in hashes.items()}

    ProcessorInputs.get_mm_hashes = get_scoped_hashes
    for executor in (renderer._executor, renderer._mm_executor):
        executor.submit = partial(_submit_with_context, executor.submit)


def _submit_with_context(submit: Any, *args: Any, **kwargs: Any) -> Any:
    """Copies the context, so that the renderer's threads know whose request they work on."""
    return submit(copy_context().run, *args, **kwargs)
