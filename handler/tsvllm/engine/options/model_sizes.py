"""What vLLM makes of a model before it loads any weights."""

import argparse
from contextlib import suppress
from dataclasses import dataclass

from tsvllm.errors import ConfigError

_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


@dataclass(frozen=True)
class ModelSizes:
    max_model_len: int
    bytes_per_value: int
    # On one device, over the layers that keep every token.
    kv_bytes_per_token: int
    # Whether other layers keep a window or a state, which that figure leaves out.
    has_other_layers: bool
    is_moe: bool
    is_multimodal: bool
    is_quantized: bool
    has_mtp_heads: bool
    generates_text: bool  # unlike a model that only embeds, scores or transcribes


def model_sizes(args: argparse.Namespace) -> ModelSizes:
    """Raises ConfigError for a model or an option that the engine would refuse too."""
    from vllm import AsyncEngineArgs

    try:
        model = AsyncEngineArgs.from_cli_args(args).create_model_config()
    except ValueError as error:
        # Pydantic's own text would repeat every option, tokens included.
        first = error.errors()[0] if hasattr(error, "errors") else {"msg": str(error), "loc": ()}
        reason = " ".join([*map(str, first["loc"]), *str(first["msg"]).split()])
        raise ConfigError(f"vLLM refuses the model: {reason[:600]}") from None
    stages = args.pipeline_parallel_size
    layers = total = model.get_total_num_hidden_layers()
    if kinds := getattr(model.hf_text_config, "layer_types", None):
        layers = sum(kind in ("attention", "full_attention") for kind in kinds)
    elif model.is_hybrid or model.is_attention_free:
        whole = argparse.Namespace(rank=0, tensor_parallel_size=1, pipeline_parallel_size=1)
        with suppress(ValueError):
            layers = model.get_num_layers_by_block_type(whole)
    elif model.get_sliding_window():
        layers = 0
    width = model.get_num_kv_heads(args) * model.get_head_size() * (1 if model.use_mla else 2)
    is_small = args.kv_cache_dtype not in ("auto", "float16", "bfloat16")
    per_token = layers * width * (1 if is_small else model.dtype.itemsize) // stages
    return ModelSizes(
        max_model_len=model.max_model_len,
        bytes_per_value=model.dtype.itemsize,
        kv_bytes_per_token=0 if model.attn_type == "encoder_only" else per_token,
        has_other_layers=layers != total or model.is_hybrid,
        is_moe=model.is_moe,
        is_multimodal=model.is_multimodal_model,
        is_quantized=model.quantization is not None,
        has_mtp_heads=any(getattr(model.hf_text_config, key, 0) for key in _MTP_LAYERS),
        generates_text=model.runner_type == "generate"
        and not model._model_info.supports_transcription_only,
    )
