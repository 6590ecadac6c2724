"""Reads a model's YAML. Every command and the worker use this package, so they all agree."""

from tsvllm.config.loader import dump_config, load_config, load_target
from tsvllm.config.schema import ENGINE, Config, Limits

__all__ = ["ENGINE", "Config", "Limits", "dump_config", "load_config", "load_target"]
