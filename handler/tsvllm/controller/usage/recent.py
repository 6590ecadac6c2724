"""The last minutes' speed, for the page. It is kept in memory only."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tsvllm.protocol import Row

STEP_S = 5
STEPS_KEPT = 60


@dataclass
class _Step:
    prompt: int = 0
    output: int = 0
    first_tokens: int = 0  # how many requests got their first token
    ttft_sum_ms: float = 0
    ttft_max_ms: float = 0


class Recent:
    """Where a method takes a `key`, None stands for all keys."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[str | None, _Step]] = {}

    def add_tokens(self, key: str, prompt: int, output: int, now: float) -> None:
        for step in self._steps_of(key, now, now):
            step.prompt += prompt
            step.output += output

    def add_request(self, request: Row, now: float) -> None:
        if request.output:
            ttft_ms = request.model_wait_ms + request.queue_ms + request.prompt_ms
            for step in self._steps_of(request.key, request.time + ttft_ms / 1000, now):
                step.first_tokens += 1
                step.ttft_sum_ms += ttft_ms
                step.ttft_max_ms = max(step.ttft_max_ms, ttft_ms)

    def speeds(self, key: str | None, now: float) -> list[dict[str, Any]]:
        """One point for each step that has ended, the oldest first."""
        current = int(now // STEP_S)
        return [
            _point(number, self._steps.get(number, {}).get(key) or _Step())
            for number in range(current - STEPS_KEPT, current)
        ]

    def _steps_of(self, key: str, moment: float, now: float) -> tuple[_Step, _Step]:
        number = int(moment // STEP_S)
        if number not in self._steps:
            oldest = now // STEP_S - STEPS_KEPT
            self._steps = {each: step for each, step in self._steps.items() if each >= oldest}
            self._steps[number] = defaultdict(_Step)
        return self._steps[number][key], self._steps[number][None]


def _point(number: int, step: _Step) -> dict[str, Any]:
    return {
        "at": (number + 1) * STEP_S,
        "prompt_per_s": step.prompt / STEP_S,
        "output_per_s": step.output / STEP_S,
        "ttft_mean_ms": step.ttft_sum_ms / step.first_tokens if step.first_tokens else None,
        "ttft_max_ms": step.ttft_max_ms if step.first_tokens else None,
    }
