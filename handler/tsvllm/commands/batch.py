"""`tsvllm batch`: runs a file of requests on a server, and writes the results in its order."""

import argparse
import hashlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tsvllm.commands.client import add_client_flags, client_of
from tsvllm.controller.batches.input_file import InputFile
from tsvllm.controller.batches.records import ANY_ENDPOINT, ENDED
from tsvllm.deploy import arguments
from tsvllm.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from httpx import Client

_POLL_S = 0.5
_TAG = "tsvllm_batch"  # in a batch's metadata: a digest of the command's input and output
Json = dict[str, Any]


def add_commands(commands: Any) -> None:
    summary = "Run a JSONL file of requests on a server, at low priority."
    add = arguments.add_command(commands, "batch", _batch, summary, False)
    add("file", type=Path, metavar="FILE", help="in the format of OpenAI's Batch API")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="the results' file")
    add_client_flags(add)


def _batch(args: argparse.Namespace) -> int:
    _check_paths(args.file, args.output)
    source = InputFile(args.file)
    if problems := source.backlog().problems:
        raise ConfigError("\n".join(f"{args.file}: {each.message}" for each in problems[:10]))
    urls = {request.custom_id: request.url for request in source.requests()}
    order = {custom_id: index for index, custom_id in enumerate(urls)}
    endpoint, *others = set(urls.values())
    tag = _tag(args.file, args.output)
    with client_of(args) as client:
        if batch := _find_interrupted(client, tag):
            _say(f"picking up {batch['id']}")
        else:
            batch = _submit(client, args.file, ANY_ENDPOINT if others else endpoint, tag)
            _say(f"submitted {batch['id']}; it goes on if you interrupt this command")
        batch = _follow(client, batch)
        if batch["status"] != "failed":
            _download(client, batch, order, args.output)
        # With the input file gone, the same command starts a new batch.
        with suppress(RequestError):
            client.delete(f"/v1/files/{batch['input_file_id']}")
    for message in _messages(batch):
        _say(message)
    if batch["status"] == "failed":
        return 1
    counts = batch["request_counts"]
    print(f"{batch['status']}: {counts['completed']} succeeded, {counts['failed']} failed")
    return 1 if counts["failed"] else 0


def _check_paths(file: Path, output: Path) -> None:
    """Finds a wrong path before the batch runs, and not hours later when it has ended."""
    if not file.is_file():
        raise ConfigError(f"there is no file {file}")
    if not output.parent.is_dir():
        raise ConfigError(f"there is no folder {output.parent}")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ConfigError(f"cannot write a file at {output}")
    if output.exists() and output.samefile(file):
        raise ConfigError("--output would overwrite the requests")


def _tag(file: Path, output: Path) -> str:
    digest = hashlib.sha256(os.fsencode(output.absolute()))
    with file.open("rb") as stream:
        while piece := stream.read(1024 * 1024):
            digest.update(piece)
    return digest.hexdigest()


def _find_interrupted(client: "Client", tag: str) -> Json | None:
    """The batch of an interrupted run of this command. A finished run deletes its input file."""
    batch = next((b for b in _batches(client) if (b["metadata"] or {}).get(_TAG) == tag), None)
    try:
        return batch if batch and client.get(f"/v1/files/{batch['input_file_id']}") else None
    except RequestError as error:
        if error.status != 404:
            raise
        return None


def _batches(client: "Client") -> Iterator[Json]:
    page: Json = {"has_more": True, "last_id": ""}
    while page["has_more"]:
        page = client.get("/v1/batches", params={"limit": 100, "after": page["last_id"]}).json()
        yield from page["data"]


def _submit(client: "Client", file: Path, endpoint: str, tag: str) -> Json:
    with file.open("rb") as stream:
        named = (file.name.encode(errors="replace").decode(), stream)
        uploaded = client.post("/v1/files", data={"purpose": "batch"}, files={"file": named}).json()
    body = {"input_file_id": uploaded["id"], "endpoint": endpoint, "completion_window": "24h"}
    try:
        return client.post("/v1/batches", json=body | {"metadata": {_TAG: tag}}).json()
    except RequestError:
        client.delete(f"/v1/files/{uploaded['id']}")
        raise


def _follow(client: "Client", batch: Json) -> Json:
    from tqdm import tqdm

    def ended() -> int:
        return batch["request_counts"]["completed"] + batch["request_counts"]["failed"]

    said: set[str] = set()
    every_s = 0 if sys.stderr.isatty() else 30  # in a log, each update of the bar is a new line
    with tqdm(initial=ended(), unit=" requests", mininterval=every_s, miniters=0) as bar:

        def say_once(text: str) -> None:
            if text not in said:
                said.add(text)
                bar.write(f"waiting: {text}", file=sys.stderr)

        while batch["status"] not in ENDED:
            for message in _messages(batch):
                say_once(message)
            time.sleep(_POLL_S)
            batch = _read_again(client, batch, say_once)
            bar.total = batch["request_counts"]["total"]
            bar.update(ended() - bar.n)
    return batch


def _read_again(client: "Client", batch: Json, say: Callable[[str], None]) -> Json:
    """A batch outlasts a restart of its server, so the command does too."""
    from httpx import TransportError

    try:
        return client.get(f"/v1/batches/{batch['id']}", timeout=30).json()
    except (TransportError, RequestError) as error:
        if isinstance(error, RequestError) and error.status < 429:
            raise
        say(f"the server does not answer ({error})")
        return batch


def _download(client: "Client", batch: Json, order: dict[str, int], output: Path) -> None:
    folder = output.resolve().parent if output.is_file() or not output.exists() else None
    with tempfile.TemporaryFile(dir=folder) as results:
        for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            with client.stream("GET", f"/v1/files/{file_id}/content") as reply:
                results.writelines(reply.iter_bytes())
        offsets = {}
        results.seek(offset := 0)
        for line in results:
            offsets[json.loads(line)["custom_id"]] = offset
            offset += len(line)
        with output.open("wb") as ordered:
            for custom_id in sorted(offsets, key=order.__getitem__):
                results.seek(offsets[custom_id])
                ordered.write(results.readline())


def _messages(batch: Json) -> list[str]:
    return [each["message"] for each in (batch["errors"] or {}).get("data", ())]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
