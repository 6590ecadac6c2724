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
    # The first model's estimate, and each model's by its name.
    memory: dict[str, Any] | None = None
    memory_by_model: dict[str, Any] = field(default_factory=dict)

    def add(self, other: "Report", name: str, is_one_of_many: bool) -> None:
        """Takes over the findings on the model `name`."""
        label = f"{name}: " if is_one_of_many else ""
        self.errors += [label + line for line in other.errors]
        self.warnings += [label + line for line in other.warnings]
        self.notes += [label + line for line in other.notes]
        if not self.memory_by_model:
            self.memory = other.memory
        self.memory_by_model[name] = other.memory

    @contextmanager
    def step(self) -> Iterator[None]:
        """Records an error and goes on, so that one run names them all."""
        try:
            yield
        except TsvllmError as error:
            self.errors.append(str(error))
