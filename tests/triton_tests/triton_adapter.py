"""A LoRA adapter for the one-layer test model."""

import json
from pathlib import Path


def make_adapter(folder: Path, width=64, rank=8) -> Path:
    """Seeded, and strong enough to change the model's text."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    random = torch.Generator().manual_seed(1)
    module = "base_model.model.model.layers.0.self_attn.o_proj"
    weights = {
        f"{module}.lora_A.weight": torch.randn(rank, width, generator=random),
        f"{module}.lora_B.weight": torch.randn(width, rank, generator=random),
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder
