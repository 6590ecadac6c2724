"""Loads a user's handler file.

Packages call `load_handler` by this module's name, so neither may change.
"""

import importlib
from typing import Any

from tsvllm.errors import ConfigError, TsvllmError
from tsvllm.handler import OpenAIHandler
from tsvllm.worker import signatures


def load_handler(module_name: str) -> type:
    """Returns the module's handler, or else one whose `initialize` raises the reason.

    TorchServe would hide an error that was raised during the import.
    """
    try:
        return handler_in(module_name)
    except TsvllmError as error:
        failure = error

    class Unusable(OpenAIHandler):
        def initialize(self, context: Any) -> None:
            raise failure

    return Unusable


def handler_in(module_name: str) -> type:
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise TsvllmError(f"the handler file did not import: {cause}") from error
    own = {x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module_name}
    found = [each for each in own if issubclass(each, OpenAIHandler)]
    if len(found) != 1:
        problem = "the handler file must define one subclass of tsvllm.OpenAIHandler"
        raise ConfigError(f"{problem}, and has {len(found)}")
    signatures.check(found[0])
    return found[0]
