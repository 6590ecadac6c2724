"""Runs `tsvllm keys` in the test's own process."""

import contextlib
import io

from tsvllm.cli import main


def keys(file, *words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["keys", *map(str, words), "--keys", str(file)]) == 0
    return printed.getvalue().strip()


def add_key(file, name, *options):
    return keys(file, "add", name, *options)
