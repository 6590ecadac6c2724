"""The `tsvllm` command. Importing it must not import torch or vLLM."""

import argparse
import sys
from collections.abc import Sequence

from tsvllm import __version__
from tsvllm.deploy import commands as deploy
from tsvllm.errors import TsvllmError
from tsvllm.measure import commands as measure
from tsvllm.triton import commands as triton

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tsvllm", description="Serve any vLLM model through TorchServe, with the OpenAI API."
    )
    parser.add_argument("--version", action="version", version=f"tsvllm {__version__}")
    parser.set_defaults(takes_vllm_options=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for group in (deploy, measure, triton):
        group.add_commands(commands)
    args, rest = parser.parse_known_args(argv)
    if rest and not args.takes_vllm_options:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.vllm_options = rest
    try:
        return args.run(args)
    except TsvllmError as error:
        print(f"tsvllm: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
