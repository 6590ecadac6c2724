"""What vLLM says of a model before any weights load. The controller asks this in a fork."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tsvllm.config import Config
from tsvllm.engine.options import vllm_args
from tsvllm.engine.options.model_sizes import model_sizes
from tsvllm.engine.options.releases import installed_vllm
from tsvllm.errors import ConfigError


def plain_card(config: Config | None = None) -> dict[str, Any]:
    """A model's entry in `/v1/models`, as far as it is known without vLLM."""
    card = {"id": "", "object": "model", "created": 0, "owned_by": "vllm", "parent": None}
    if config and config.remote:
        return card | {"owned_by": "remote", "max_model_len": config.remote.max_model_len}
    return card


@dataclass
class Description:
    # Its entry in `/v1/models`, under any of its names.
    card: dict[str, Any] = field(default_factory=plain_card)
    vllm_version: str = field(default_factory=lambda: (installed_vllm() or "").partition("+")[0])
    generates_text: bool = True


def describe(configs: list[Config]) -> list[Description]:
    """Raises TsvllmError for the first model that is certain not to load."""
    return [Description(plain_card(each)) if each.remote else _describe(each) for each in configs]


def _describe(config: Config) -> Description:
    from vllm.entrypoints.openai.models.serving import ModelCard, ModelPermission

    args = vllm_args.parse(config)
    try:
        sizes = model_sizes(args)
    except Exception as error:
        if isinstance(error, ConfigError) and Path(args.model).exists():
            raise
        return Description()  # a hub may be back by the time of the load
    card = ModelCard(
        id="", root=args.model, max_model_len=sizes.max_model_len, permission=[ModelPermission()]
    )
    return Description(card.model_dump(), generates_text=sizes.generates_text)
