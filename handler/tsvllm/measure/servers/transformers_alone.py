"""A process that times plain Transformers' `generate` on a config's model."""

import sys
from pathlib import Path
from time import perf_counter
from typing import Any

from tsvllm.config import Config, load_config
from tsvllm.measure.servers import pipe

# Without the cache, each token costs a whole prefill; a few of them give the rate.
_MAX_DECODE_S = 1.5
_LEAST_TOKENS = 4


def _load(config: Config) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    engine = config.engine
    trust = {"trust_remote_code": bool(engine.get("trust_remote_code"))}
    source = trust | {"revision": engine.get("revision"), "cache_dir": engine.get("download_dir")}
    shape = AutoConfig.from_pretrained(config.model, **source, **engine.get("hf_overrides", {}))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if (name := engine.get("dtype", "auto")) != "auto":
        dtype = getattr(torch, name)
    elif (dtype := shape.dtype or torch.float32) == torch.float32 and device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16  # as vLLM
    if engine.get("load_format") == "dummy":
        with device:
            return AutoModelForCausalLM.from_config(shape, dtype=dtype, **trust).eval()
    model = AutoModelForCausalLM.from_pretrained(config.model, config=shape, dtype=dtype, **source)
    return model.to(device).eval()


def _time(model: Any, prompt: int, reply: int, use_cache: bool) -> dict[str, float | None]:
    import torch

    times: list[float] = []

    def enough(tokens: Any, *_: Any, **__: Any) -> Any:
        tokens[0, -1].item()  # waits for the device
        times.append(perf_counter())
        late = len(times) >= _LEAST_TOKENS and times[-1] - times[0] > _MAX_DECODE_S
        return torch.tensor([late and not use_cache], device=tokens.device)

    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (1, prompt), device=model.device)
    start = perf_counter()
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        min_new_tokens=reply,
        max_new_tokens=reply,
        do_sample=False,
        use_cache=use_cache,
        stopping_criteria=[enough],
    )
    tpot_ms = (times[-1] - times[0]) * 1000 / (len(times) - 1) if len(times) > 1 else None
    return {"prefill_ms": (times[0] - start) * 1000, "tpot_ms": tpot_ms}


def _main(config_path: Path) -> None:
    answers = pipe.claim_stdout()
    model = _load(load_config(config_path))
    pipe.send(answers, "ready")
    while order := pipe.next_order():
        pipe.send(answers, _time(model, **order))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
