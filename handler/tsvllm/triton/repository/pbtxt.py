"""config.pbtxt, through protobuf's text format and Triton's own schema."""

import re
from pathlib import Path
from typing import Any

from tsvllm.config.text import read_text
from tsvllm.errors import ConfigError, TsvllmError

try:
    from google.protobuf import json_format, text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig
except (ImportError, RuntimeError) as missing:  # tritonclient raises the latter without grpcio
    raise TsvllmError(
        "this command needs the `triton` extra: run `scripts/setup triton`, "
        "or `pip install '.[triton]'` in tsvllm's folder"
    ) from missing


def read(path: Path) -> dict[str, Any]:
    """The file's fields in their JSON form, without those that have their default value."""
    try:
        message = text_format.Parse(read_text(path), ModelConfig())
    except text_format.ParseError as error:
        problem = re.sub(r"^\d+:\d+ : ", "", str(error))
        line = f":{error.GetLine()}" if error.GetLine() else ""
        raise ConfigError(problem[:400], where=f"{path}{line}") from None
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def dump(fields: dict[str, Any]) -> str:
    message = json_format.ParseDict(fields, ModelConfig())
    return text_format.MessageToString(message, use_short_repeated_primitives=True)
