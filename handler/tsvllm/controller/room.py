"""Decides which replicas may load, and which must step aside for them. It keeps no state."""

import enum
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

# A client that sends one request after another leaves shorter gaps than this.
IDLE_S = 0.5
# A batch takes the place only of a model that nobody has used for this long.
IDLE_FOR_A_BATCH_S = 60
_ROUNDING = 1e-6


class Use(enum.Enum):
    """How one replica stands towards the memory that it takes when it is loaded."""

    PINNED = "it is not on demand, and keeps its memory"
    RESTING = "it holds none and wants none"
    WANTING = "it waits for room"
    ARRIVING = "it is loading for someone, and cannot step aside yet"
    UNWANTED = "it is loading for requests that have all left"
    SERVING = "it is loaded"
    LEAVING = "it is about to free its memory"


@dataclass(eq=False)
class Claim:
    model: str
    shares: dict[str, float]  # of each device
    use: Use
    age_s: float = 0  # how long it has had this use
    idle_s: float = 0  # how long no person has had a request open
    turn_s: float = 0  # how long it may go on serving while others wait
    will_pin: bool = False  # it is wanted for good
    for_batch: bool = False  # only a batch wants it, and that has time
    is_new: bool = False  # its worker has yet to load, as when it replaces one that died


@dataclass
class Plan:
    load: list[Claim] = field(default_factory=list)
    step_aside: list[Claim] = field(default_factory=list)


class Room:
    def __init__(self, claims: Iterable[Claim], max_loaded: int) -> None:
        """`max_loaded` counts models, not replicas. 0 is no limit."""
        self._claims = list(claims)
        self._max_loaded = max_loaded

    def plan(self) -> Plan:
        """Those that want room get it in the order in which they asked."""
        plan = Plan()
        # Room that an earlier claim waits for is not there for a later one to take.
        fixed = self._having(Use.PINNED)
        movable = self._having(Use.LEAVING, Use.UNWANTED, Use.SERVING, Use.ARRIVING)
        wanting = self._having(Use.WANTING)
        for wanted in sorted(wanting, key=lambda c: (not c.will_pin, c.for_batch, -c.age_s)):
            if self.why_never(wanted):
                # Shares can be estimates, so vLLM has the last word on a model that was asked for.
                plan.load += [wanted] if wanted.will_pin else []
                continue
            if self._fits(wanted, fixed + movable):
                plan.load.append(wanted)
            elif self._fits(wanted, fixed):
                plan.step_aside += self._in_the_way(wanted, fixed, movable)
            fixed.append(wanted)
        # A model's other replicas load with it, if that costs no other model its place.
        loading = {claim.model for claim in plan.load}
        up = {c.model for c in self._having(Use.SERVING, Use.ARRIVING) if c not in plan.step_aside}
        for resting in self._having(Use.RESTING):
            follows = resting.model in loading or (resting.is_new and resting.model in up)
            if follows and self._fits(resting, fixed + movable):
                plan.load.append(resting)
                fixed.append(resting)
        return plan

    def is_free_for(self, wanted: Claim) -> bool:
        """Whether it fits with nobody stepping aside."""
        return self._fits(wanted, [c for c in self._claims if c.use is not Use.RESTING])

    def why_never(self, wanted: Claim) -> str:
        """Empty if it fits once every replica that is on demand has stepped aside."""
        pinned = self._having(Use.PINNED)
        if self._fits(wanted, pinned):
            return ""
        names = ", ".join(dict.fromkeys(claim.model for claim in pinned))
        limit = "the places of --max-loaded" if _fits_in_memory(wanted, pinned) else "the memory"
        return f"models that are not on demand ({names}) hold {limit} that it needs"

    def _in_the_way(self, wanted: Claim, fixed: list[Claim], movable: list[Claim]) -> list[Claim]:
        staying = list(fixed)
        going: list[Claim] = []
        for claim in reversed(movable):
            (staying if self._fits(wanted, [*staying, claim]) else going).append(claim)
        # None goes before all can: it would stand idle for nothing, or ask for its place again.
        if all(_can_go(claim, wanted) for claim in going):
            return [claim for claim in going if claim.use is not Use.LEAVING]
        return []

    def _fits(self, wanted: Claim, others: list[Claim]) -> bool:
        models = {claim.model for claim in others} | {wanted.model}
        return not 0 < self._max_loaded < len(models) and _fits_in_memory(wanted, others)

    def _having(self, *uses: Use) -> list[Claim]:
        """In the order of `uses`, and then the longest idle and the longest in place first."""
        found = [claim for claim in self._claims if claim.use in uses]
        return sorted(found, key=lambda c: (uses.index(c.use), -c.idle_s, -c.age_s))


def _can_go(claim: Claim, wanted: Claim) -> bool:
    if claim.use is not Use.SERVING:
        return claim.use is not Use.ARRIVING
    if wanted.for_batch:
        return claim.idle_s >= IDLE_FOR_A_BATCH_S and claim.age_s >= IDLE_FOR_A_BATCH_S
    return claim.idle_s >= IDLE_S or claim.age_s >= claim.turn_s


def _fits_in_memory(wanted: Claim, others: list[Claim]) -> bool:
    """Alone on a device it may always try: a share can be an estimate, and vLLM decides."""
    taken: Counter[str] = Counter()
    for claim in others:
        taken.update(claim.shares)
    return all(
        taken[device] + share <= 1 + _ROUNDING
        for device, share in wanted.shares.items()
        if device in taken
    )
