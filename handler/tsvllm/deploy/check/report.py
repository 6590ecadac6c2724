"""What `tsvllm check` found."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tsvllm.errors import TsvllmError


@dataclass
class Report:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    memory: dict[str, Any] | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        """Records an error and goes on, so that one run names them all."""
        try:
            yield
        except TsvllmError as error:
            self.errors.append(str(error))
