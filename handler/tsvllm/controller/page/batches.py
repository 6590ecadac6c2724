"""The rows of the page's table of batches, which has OpenAI's and Anthropic's alike."""

from typing import Any

from tsvllm.controller.batches.records import MESSAGES, Batch
from tsvllm.controller.http.web import Caller

_FIELDS = ("id", "key", "endpoint", "model", "metadata", "status", "created_at", "total")


def batch_rows(batches: list[Batch], caller: Caller, most: int) -> list[dict[str, Any]]:
    """Every unfinished batch, and then the newest of the others, up to `most` in all."""
    # What follows the prefix of an id sorts by time.
    batches = sorted(batches, key=lambda b: (not b.has_ended, b.id.partition("_")[2]), reverse=True)
    return [_row(b, caller) for n, b in enumerate(batches) if n < most or not b.has_ended]


def _row(batch: Batch, caller: Caller) -> dict[str, Any]:
    succeeded, failed = batch.tally.succeeded, batch.tally.outcomes.get("errored", 0)
    return {name: getattr(batch, name) for name in _FIELDS} | {
        "succeeded": succeeded,
        "failed": failed,
        "not_run": batch.total - succeeded - failed if batch.has_ended else 0,
        "problems": [problem.message for problem in batch.problems],
        # Only its owner may read a batch's results.
        "downloads": _downloads(batch) if batch.has_ended and batch.key == caller.name else {},
    }


def _downloads(batch: Batch) -> dict[str, str]:
    files = batch.result_files()
    if batch.endpoint == MESSAGES:
        return {"Results": f"{MESSAGES}/batches/{batch.id}/results"} if files else {}
    labels = {"output": "Results", "error": "Errors"}
    return {labels[kind]: f"/v1/files/{id}/content" for id, kind in files.items()}
