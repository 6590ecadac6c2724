"""What `tune` knows of one engine setting at one client count."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean, median, stdev

from tsvllm.measure.load.stats import Figures


@dataclass(frozen=True)
class Setting:
    max_num_seqs: int
    max_num_batched_tokens: int | None  # None: left as the config has it

    def options(self) -> dict[str, int]:
        return {key: value for key, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Targets:
    ttft_p95_ms: float
    tpot_p95_ms: float

    def shares(self, run: Figures) -> dict[str, float]:
        """How much of each target a run used. Replies of one token have no TPOT."""
        return {key: (run[key] or 0) / target for key, target in vars(self).items()}

    def strain(self, run: Figures) -> float:
        """The larger share of a target that the run used. It met both if this is at most 1."""
        return math.inf if run["failed"] else max(self.shares(run).values())


@dataclass
class Level:
    """The runs of one engine setting at one client count."""

    setting: Setting
    clients: int
    targets: Targets
    runs: list[Figures] = field(default_factory=list)
    overload: Figures | None = None  # with random arrivals, and `clients` as the most in flight

    @property
    def worst(self) -> Figures:
        """The run that used the largest share of a target. The overload counts as one."""
        return max([*self.runs, *filter(None, [self.overload])], key=self.targets.strain)

    @property
    def tokens_per_s(self) -> float:
        return median(run["tokens_per_s"] for run in self.runs)

    @property
    def strains(self) -> list[float]:
        return [self.targets.strain(run) for run in self.runs]

    @property
    def worst_strain(self) -> float:
        return self.targets.strain(self.worst)

    @property
    def strain(self) -> float:
        return median(self.strains)

    @property
    def binding(self) -> str:
        """The target that the worst run used the most of, or "failed" if a request failed."""
        shares = self.targets.shares(self.worst)
        return "failed" if self.worst["failed"] else max(shares, key=lambda key: shares[key])


def noise(repeats: Iterable[list[float]]) -> float:
    """The median, over the measurements, of the relative standard deviation of their repeats."""
    spreads = [stdev(x) / fmean(x) for x in repeats if len(x) > 1 and 0 < fmean(x) < math.inf]
    return median(spreads) if spreads else 0.0
