"""Loads a user's handler file. As a command, it says whether a worker could use that file."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.handler import OpenAIHandler
from tsvllm.worker import signatures


def load_handler(path: Path) -> type:
    """The file's handler, or one that reports why there is none: TorchServe would bury that."""
    try:
        return _handler_in(path)
    except TsvllmError as error:
        failure = error

    class Unusable(OpenAIHandler):
        def initialize(self, context: Any) -> None:
            raise failure

    return Unusable


def _handler_in(path: Path) -> type:
    name = "tsvllm_user_handler"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise TsvllmError(f"the handler file did not import: {cause}") from error
    found = {
        each
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, OpenAIHandler) and each.__module__ == name
    }
    if len(found) != 1:
        problem = "the handler file must define one subclass of tsvllm.OpenAIHandler"
        raise ConfigError(f"{problem}, and has {len(found)}")
    return found.pop()


if __name__ == "__main__":
    try:
        signatures.check(_handler_in(Path(sys.argv[1])))
    except TsvllmError as error:
        print(error, file=sys.stderr)
        sys.exit(ConfigError.exit_code)
