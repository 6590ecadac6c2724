"""What is stored about a file and a batch. Fields are named as in OpenAI's API."""

import secrets
import time
from typing import Literal

from msgspec import Struct, field

DAY_S = 24 * 3600
KEPT_S = 30 * DAY_S
MESSAGES = "/v1/messages"  # the endpoint of each of Anthropic's batches
ANY_ENDPOINT = "any"  # each request of such a batch goes to its own `url`
ENDED = ("completed", "failed", "expired", "cancelled")

Outcome = Literal["succeeded", "errored", "canceled", "expired"]


def new_id(prefix: str) -> str:
    """It sorts by time, so a list can go on from an id that has been deleted since."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class File(Struct):
    id: str
    key: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None
    format_version: Literal[1] = 1


class Problem(Struct):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Tally(Struct):
    """How a batch's requests have ended so far, and the tokens that they took."""

    outcomes: dict[Outcome, int] = field(default_factory=dict, name="lines")
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def ended(self) -> int:
        return sum(self.outcomes.values())

    @property
    def succeeded(self) -> int:
        return self.outcomes.get("succeeded", 0)

    @property
    def failed(self) -> int:
        return sum(count for outcome, count in self.outcomes.items() if outcome != "succeeded")


class Batch(Struct):
    id: str
    key: str
    endpoint: str
    input_file_id: str
    created_at: int
    expires_at: int
    metadata: dict[str, str] | None = None
    output_kept_s: int = KEPT_S
    status: str = "validating"
    # When it reached each status.
    reached: dict[str, int] = field(default_factory=dict)
    model: str | None = None
    total: int = 0
    tally: Tally = field(default_factory=Tally)
    # Why it failed or was stopped, or why it is waiting now.
    problems: list[Problem] = field(default_factory=list)
    format_version: Literal[1] = 1

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    @property
    def output_file_id(self) -> str:
        return f"file-{self.id.partition('_')[2]}-output"

    @property
    def error_file_id(self) -> str:
        return f"file-{self.id.partition('_')[2]}-errors"

    def result_files(self) -> dict[str, str]:
        """The id and the kind of each result file that is not empty."""
        files = {self.output_file_id: "output"} if self.tally.succeeded else {}
        return files | ({self.error_file_id: "error"} if self.tally.failed else {})

    def move_to(self, status: str) -> None:
        self.status = status
        self.reached.setdefault(status, now())

    def fail(self, *problems: Problem) -> None:
        self.problems = list(problems)
        self.move_to("failed")

    def wait_for(self, reason: str | None) -> None:
        """Records why the batch is waiting, for its owner to see. None clears that."""
        others = [problem for problem in self.problems if problem.code != "waiting"]
        self.problems = others + ([Problem("waiting", reason)] if reason else [])

    def is_urgent(self) -> bool:
        """Whether it has fallen so far behind that its requests must compete with interactive ones.

        It is held to a steady pace that starts when a quarter of its completion window has passed,
        and finishes at three quarters.
        """
        used = (time.time() - self.created_at) / (self.expires_at - self.created_at)
        return self.tally.ended < self.total * (used - 0.25) / 0.5
