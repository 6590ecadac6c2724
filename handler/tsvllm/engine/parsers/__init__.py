"""Finds the reasoning parser and the tool parser that a model needs, so that no flag names them.

No list of models decides. The model's own chat template shows what the model will say, each of
vLLM's parsers is given that to read, and the best of those that read it rightly is chosen.
"""

import argparse
from collections.abc import Iterator

from tsvllm.config import Config
from tsvllm.engine.parsers import reasoning, tools
from tsvllm.engine.parsers.samples import text_renderer
from tsvllm.engine.parsers.search import NoParser


def describe_choices(config: Config, args: argparse.Namespace) -> Iterator[str]:
    """What a server would choose for each parser that no flag names. It needs no engine."""
    if (renderer := text_renderer(args)) is None:
        return
    if reasoning.is_left_to_us(config, args):
        try:
            choice, _ = reasoning.find_parser(renderer, args)
            args = argparse.Namespace(**vars(args) | {"reasoning_parser": choice.parser})
            yield str(choice)
        except NoParser as error:
            yield str(error)
    if tools.is_left_to_us(config):
        try:
            yield str(tools.find_parser(renderer, args))
        except NoParser as error:
            yield str(error)
