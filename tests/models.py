"""The models that tests serve."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_tiny_model(folder: Path, max_length=4096, seed=0) -> Path:
    """A one-layer Llama with seeded random weights and SmolLM2's tokenizer: fast, and nonsense."""
    import torch
    from safetensors.torch import save_file

    tokenizer_files = ["tokenizer*.json", "special_tokens_map.json"]
    source = Path(snapshot_download(SMOLLM, allow_patterns=tokenizer_files))
    folder.mkdir(parents=True)
    for pattern in tokenizer_files:
        for file in source.glob(pattern):
            shutil.copy(file, folder)
    width, vocabulary = 64, 49152
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": vocabulary,
        "max_position_embeddings": max_length,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    random = torch.Generator().manual_seed(seed)
    layer = "model.layers.0"
    matrices = {"model.embed_tokens": vocabulary, "lm_head": vocabulary}
    matrices |= {f"{layer}.self_attn.{part}_proj": width for part in "qkvo"}
    matrices |= {f"{layer}.mlp.{part}_proj": width for part in ("gate", "up", "down")}
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    weights = {k: torch.randn(rows, width, generator=random) * 0.2 for k, rows in matrices.items()}
    weights |= {name: torch.ones(width) for name in norms}
    save_file({f"{k}.weight": v for k, v in weights.items()}, folder / "model.safetensors")
    return folder
