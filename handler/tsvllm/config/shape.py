"""A rough picture of a model from its config.json, for when vLLM cannot be asked."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tsvllm.config.schema import Config
from tsvllm.config.text import read_json_object

_SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "width": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "decoder_attention_heads"),
    "length": ("max_position_embeddings", "n_positions", "max_target_positions"),
}


@dataclass(frozen=True)
class Shape:
    values: dict[str, Any]

    def get(self, name: str, default: int = 0) -> int:
        found = (self.values.get(key) for key in _SPELLINGS.get(name, (name,)))
        return next((value for value in found if type(value) is int and value > 0), default)

    @property
    def is_decoder(self) -> bool:
        names = str(self.values.get("architectures"))
        return any(kind in names for kind in ("CausalLM", "Generation", "LMHead"))

    @property
    def _head_width(self) -> int:
        return self.get("head_dim", self.get("width") // self.get("heads", 1))

    @property
    def kv_values_per_token(self) -> int:
        """Counts as if every layer attended to every token, so it is never an underestimate."""
        if not self.is_decoder:
            return 0
        heads = self.get("num_key_value_heads", self.get("heads"))
        return 2 * self.get("layers") * heads * self._head_width

    @property
    def parameters(self) -> int:
        """As for Llama, with a gated MLP."""
        width, heads = self.get("width"), self.get("heads")
        attention = 2 * width * self._head_width * (heads + self.get("num_key_value_heads", heads))
        layer = attention + 3 * width * self.get("intermediate_size", 4 * width)
        tables = 1 if self.values.get("tie_word_embeddings") else 2
        return self.get("layers") * layer + tables * self.get("vocab_size") * width


def read_shape(config: Config) -> Shape:
    """Empty if the file cannot be had. Loading the model will then say why."""
    with suppress(Exception):
        model = config.engine.get("hf_config_path", config.engine["model"])
        folder = config.find(model)
        values = read_json_object(folder / "config.json" if folder else _from_hub(config, model))
        return Shape((values.get("text_config") or {}) | values)
    return Shape({})


def _from_hub(config: Config, model: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision, token = config.engine.get("revision"), config.engine.get("hf_token")
    cached = try_to_load_from_cache(model, "config.json", revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(model, "config.json", revision=revision, token=token))
