"""Models with no weights, whose chat templates are those that real families ship.

The package `trl` keeps such templates, and `scripts/test` unpacks it.
"""

import json
import re
from pathlib import Path

from scripted_engine import make_weightless_model

TEMPLATES = Path(__file__).parents[2] / ".venv-templates" / "trl" / "chat_templates"
# A family's own tokenizer has one token for each such mark in its template.
_SPECIAL = re.compile(r"<\|[^\s<>']+>|<\w+\|>|\[/?[A-Z_]{4,}\]")
_PLAIN = re.compile(r"</?(?:tool_call|think|arg_key|arg_value|function_calls)>")


def make_model_with_template(folder, template, model_type="llama", ends=(), marks=()):
    """`ends` are tokens at which the family stops, and `marks` others that its tokenizer has."""
    from transformers import AutoTokenizer

    make_weightless_model(folder, "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = source = (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer.add_tokens(sorted({*_SPECIAL.findall(source), *marks}), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_PLAIN.findall(source))))
    tokenizer.save_pretrained(folder)
    stops = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *ends])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    config = json.loads((folder / "config.json").read_text()) | {"model_type": model_type}
    (folder / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 2}))
    return folder
