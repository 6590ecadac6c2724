"""The models that tests serve."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}


def make_tiny_model(
    folder: Path, max_length=4096, seed=0, family="Llama", vocabulary=49152
) -> Path:
    """One layer with seeded random weights, and SmolLM2's tokenizer: fast, and nonsense."""
    import torch
    from safetensors.torch import save_file

    tokenizer_files = ["tokenizer*.json", "special_tokens_map.json"]
    source = Path(snapshot_download(SMOLLM, allow_patterns=tokenizer_files))
    folder.mkdir(parents=True)
    for pattern in tokenizer_files:
        for file in source.glob(pattern):
            shutil.copy(file, folder)
    _cut_tokenizer(folder / "tokenizer.json", vocabulary)
    width = 64
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": width,
        "head_dim": width // 2,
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
    if family == "Qwen3":
        weights |= {f"{layer}.self_attn.{part}_norm": torch.ones(width // 2) for part in "qk"}
    save_file({f"{k}.weight": v for k, v in weights.items()}, folder / "model.safetensors")
    return folder


def make_tiny_classifier(folder: Path) -> Path:
    """The tiny model with two labels in place of its vocabulary. Its prompts can be cached."""
    from safetensors.torch import load_file, save_file

    file = make_tiny_model(folder) / "model.safetensors"
    weights = load_file(file)
    weights["score.weight"] = weights.pop("lm_head.weight")[:2].clone()
    save_file(weights, file)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    return folder


def make_one_word_model(folder: Path, token) -> Path:
    """The tiny model, with weights that leave it only one token to say."""
    from safetensors.torch import load_file, save_file

    file = make_tiny_model(folder, max_length=32768) / "model.safetensors"
    weights = {name: 0 * value for name, value in load_file(file).items()}
    for name in ("model.embed_tokens.weight", "model.norm.weight"):
        weights[name] += 1
    weights["lm_head.weight"][token] = 1
    save_file(weights, file)
    return folder


def make_thinking_model(folder: Path) -> Path:
    """The tiny model, made to say "<think>So</think>Yes". After an empty line it says "Yes"."""
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer

    file = make_tiny_model(folder) / "model.safetensors"
    for each in make_thinking_tokenizer(folder / "thinking").glob("tokenizer*"):
        shutil.copy(each, folder)
    weights = {name: 0 * value for name, value in load_file(file).items()}
    weights["model.norm.weight"] += 1
    embed, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    number = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id
    embed[:, 0] = head[number("<think>"), 0] = 1
    follows = {"<think>": "So", "So": "</think>", "</think>": "Yes", "ĊĊ": "Yes"}
    for axis, (token, following) in enumerate((follows | {"Yes": "<|im_end|>"}).items(), 1):
        embed[number(token), 0] = 0
        embed[number(token), axis] = head[number(following), axis] = 1
    save_file(weights, file)
    return folder


def _cut_tokenizer(file: Path, size):
    tokenizer = json.loads(file.read_bytes())
    model = tokenizer["model"]
    if size == len(model["vocab"]):
        return
    # vLLM's decisions need these two words whole.
    tokens = [*sorted(model["vocab"], key=model["vocab"].get)[: size - 2], "yes", "no"]
    model |= {"vocab": {token: id_ for id_, token in enumerate(tokens)}, "ignore_merges": True}
    model["merges"] = [pair for pair in model["merges"] if pair.replace(" ", "") in model["vocab"]]
    file.write_text(json.dumps(tokenizer))


def make_adapter(folder: Path, width, layers, seed=0) -> Path:
    """A LoRA adapter with seeded random weights on each layer's output projection."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    random = torch.Generator().manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{part}.weight": 0.2
        * torch.randn(shape, generator=random)
        for layer in range(layers)
        for part, shape in (("A", (8, width)), ("B", (width, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


def make_thinking_tokenizer(folder: Path) -> Path:
    """SmolLM2's tokenizer, with two idle special tokens renamed for vLLM's reasoning parser."""
    names = ["tokenizer.json", "tokenizer_config.json", "config.json"]
    source = Path(snapshot_download(SMOLLM, allow_patterns=names))
    folder.mkdir(parents=True)
    for file in (source / name for name in names):
        text = file.read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
        (folder / file.name).write_text(text)
    return folder


def make_compiled_folder(folder: Path, files=("prefill", "decoder_batch_4"), **changes) -> Path:
    """What Rebellions' compiler leaves behind, with stand-ins for the compiled graphs."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(LLAMA_3_8B))
    compiled = {
        "cls_name": "RBLNLlamaForCausalLMConfig",
        "_compile_cfgs": [{"compiled_model_name": name} for name in files],
        "batch_size": 4,
        "max_seq_len": 8192,
        "kvcache_block_size": 8192,
        "kvcache_num_blocks": 4,
        "prefill_chunk_size": 128,
        "num_devices": 4,
    }
    (folder / "rbln_config.json").write_text(json.dumps(compiled | changes))
    for name in files:
        (folder / f"{name}.rbln").write_text("graph")
    return folder


_TINY_SHAPES = {
    # Three layers with a state and one with full attention, each with experts.
    "qwen3_5_moe_text": {
        "num_hidden_layers": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "dtype": "bfloat16",
    },
    # Two layers with a window and one with full attention.
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 64,
        "tie_word_embeddings": True,
    },
}


def make_tiny_of_family(folder: Path, model_type) -> Path:
    """A few narrow layers of one of today's families, with seeded weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    make_tiny_model(folder, vocabulary=2048)
    shape = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "vocab_size": 2048}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    shape |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **shape | _TINY_SHAPES[model_type])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def make_tiny_vision_model(folder: Path) -> Path:
    """SmolVLM's architecture and processor, with one narrow layer each and seeded weights."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    names = ["*config.json", "tokenizer.json", "chat_template.json", "*tokens*.json"]
    shutil.copytree(snapshot_download(SMOLVLM, allow_patterns=names), folder, ignore=_not_json)
    config = AutoConfig.from_pretrained(folder)
    for part in (config.text_config, config.vision_config):
        part.hidden_size = part.intermediate_size = 64
        part.num_hidden_layers, part.num_attention_heads, part.initializer_range = 1, 2, 0.2
    config.text_config.update({"head_dim": 32, "num_key_value_heads": 2})
    config.text_config.max_position_embeddings = 2048
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    processor |= {"size": {"longest_edge": 512}, "do_image_splitting": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def _not_json(folder, names):
    return [name for name in names if not name.endswith(".json") or name.startswith("model.")]
