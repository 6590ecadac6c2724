"""The `tsvllm` command. Importing it must not import torch or vLLM."""

import argparse
import io
import sys
from collections.abc import Collection, Sequence

from tsvllm import __version__
from tsvllm.commands import (
    batch,
    bench,
    change,
    chat,
    connect,
    deploy,
    keys,
    requests,
    serve,
    status,
    triton,
    tune,
    usage,
)
from tsvllm.config.options import FLAG
from tsvllm.engine.options import vllm_args
from tsvllm.errors import TsvllmError

INTERRUPTED = 130
_GROUPS = (
    serve,
    status,
    change,
    chat,
    connect,
    batch,
    deploy,
    keys,
    usage,
    requests,
    bench,
    tune,
    triton,
)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be beyond the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="tsvllm", description="Serve any vLLM model through TorchServe, with the OpenAI API."
    )
    parser.add_argument("--version", action="version", version=f"tsvllm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for group in _GROUPS:
        group.add_commands(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    vllm_options: list[str] = []
    command = commands.choices.get(words[0]) if words else None
    if command and command.get_default("takes_vllm_options"):
        if topic := next((word[7:] for word in words if word.startswith("--help=")), None):
            print(command.format_help(), vllm_args.help_text(topic), sep="\n")
            return 0
        words, vllm_options = _split(words, command._option_string_actions)
    args = parser.parse_args(words)
    args.vllm_options = vllm_options
    try:
        return args.run(args)
    except (TsvllmError, OSError) as error:
        print(f"tsvllm: {error}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    except KeyboardInterrupt:
        return INTERRUPTED


def _split(words: list[str], own_flags: Collection[str]) -> tuple[list[str], list[str]]:
    """Separates our options from vLLM's.

    Left to argparse, the value of a flag that it does not know would be taken for a model.
    """
    ours: list[str] = []
    theirs: list[str] = []
    side = ours
    for word in words:
        flag, equals, value = word.partition("=")
        if FLAG.fullmatch(flag):
            side = ours if flag.replace("_", "-") in own_flags else theirs
            side.append(flag.replace("_", "-") + equals + value if side is ours else word)
        else:
            side.append(word)
    return ours, theirs
