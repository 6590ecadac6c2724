"""One YAML is the whole truth: every command, and the worker, reads it through this package."""

from tsvllm.config.loader import dump_config, load_config, load_target
from tsvllm.config.schema import ENGINE, Config, Limits

__all__ = ["ENGINE", "Config", "Limits", "dump_config", "load_config", "load_target"]
