"""Decides which replicas may load, and which are evicted for them. It keeps no state."""

import enum
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

# A client that sends one request after another leaves shorter gaps than this.
IDLE_S = 0.5
# A batch evicts only a model that has had no interactive request for this long.
IDLE_FOR_A_BATCH_S = 60
_ROUNDING = 1e-6


class Use(enum.Enum):
    """What one replica is doing with the memory that it takes when it is loaded."""

    PINNED = "it is not on demand, and keeps its memory"
    IDLE = "it holds none and wants none"
    WAITING = "it waits for memory"
    LOADING = "it is loading for a person, and cannot be evicted yet"
    LOADING_FOR_NOBODY = "it is loading for a batch, or for clients that have left"
    SERVING = "it is loaded"
    LEAVING = "it is about to free its memory"


@dataclass(eq=False)
class Claim:
    model: str
    shares: dict[str, float]  # of each device
    use: Use
    age_s: float = 0  # how long it has had this use
    idle_s: float = 0  # how long it has had no interactive request open
    turn_s: float = 0  # how long it may go on serving while others wait
    will_stay_loaded: bool = False  # it will stay loaded, since it is not on demand
    for_batch: bool = False  # only a batch wants it
    is_new: bool = False  # its worker has yet to load, as when it replaces one that died
    is_remote: bool = False  # it has no shares, and takes no slot of `max_loaded`


@dataclass
class Moves:
    load: list[Claim] = field(default_factory=list)
    evict: list[Claim] = field(default_factory=list)


class MemoryPlanner:
    """The memory of a server's devices and its limit on loaded models, with who claims them."""

    def __init__(self, claims: Iterable[Claim], max_loaded: int) -> None:
        """`max_loaded` counts models, not replicas. 0 is no limit."""
        self._claims = list(claims)
        self._max_loaded = max_loaded

    def plan(self) -> Moves:
        """Gives models memory in the order in which they asked.

        Those that will stay loaded come first, and those that only batch requests want come last.
        """
        moves = Moves()
        # Each waiting claim is added to this list, so that a later one cannot take the memory that
        # it waits for.
        fixed = self._having(Use.PINNED)
        movable = self._having(Use.LEAVING, Use.LOADING_FOR_NOBODY, Use.SERVING, Use.LOADING)
        waiting = self._having(Use.WAITING)
        for wanted in sorted(
            waiting, key=lambda c: (not c.will_stay_loaded, c.for_batch, -c.age_s)
        ):
            if self.why_never(wanted):
                # A share of memory can be an estimate, so a model that is to stay loaded is tried
                # anyway, and vLLM decides whether it fits.
                moves.load += [wanted] if wanted.will_stay_loaded else []
                continue
            if self._fits(wanted, fixed + movable):
                moves.load.append(wanted)
            elif self._fits(wanted, fixed):
                moves.evict += self._evictions_for(wanted, fixed, movable)
            fixed.append(wanted)
        # A model's other replicas load with it, if that evicts no other model.
        loading = {claim.model for claim in moves.load}
        up = {c.model for c in self._having(Use.SERVING, Use.LOADING) if c not in moves.evict}
        for idle in self._having(Use.IDLE):
            follows = idle.model in loading or (idle.is_new and idle.model in up)
            if follows and self._fits(idle, fixed + movable):
                moves.load.append(idle)
                fixed.append(idle)
        return moves

    def fits_all(self, wanted: list[Claim], may_evict: bool) -> bool:
        """Whether these fit together, with or without evicting the models that are on demand."""
        held = [claim for claim in self._claims if claim.use is not Use.IDLE]
        others = self._having(Use.PINNED) if may_evict else held
        return all(self._fits(claim, others + wanted[:at]) for at, claim in enumerate(wanted))

    def why_never(self, wanted: Claim) -> str:
        """Says why it can never load, or nothing if evicting the on-demand models would do."""
        pinned = self._having(Use.PINNED)
        if self._fits(wanted, pinned):
            return ""
        names = ", ".join(dict.fromkeys(claim.model for claim in pinned if not claim.is_remote))
        limit = "the slots of --max-loaded" if _fits_in_memory(wanted, pinned) else "the memory"
        return f"models that are not on demand ({names}) hold {limit} that it needs"

    def _evictions_for(
        self, wanted: Claim, fixed: list[Claim], movable: list[Claim]
    ) -> list[Claim]:
        staying = list(fixed)
        going: list[Claim] = []
        for claim in reversed(movable):
            (staying if self._fits(wanted, [*staying, claim]) else going).append(claim)
        # No replica is evicted until all that are in the way can be. One that went early would
        # leave its memory unused meanwhile, or would ask for it back.
        if all(_can_evict(claim, wanted) for claim in going):
            return [claim for claim in going if claim.use is not Use.LEAVING]
        return []

    def _fits(self, wanted: Claim, others: list[Claim]) -> bool:
        models = {claim.model for claim in others if not claim.is_remote} | {wanted.model}
        has_slot = wanted.is_remote or not 0 < self._max_loaded < len(models)
        return has_slot and _fits_in_memory(wanted, others)

    def _having(self, *uses: Use) -> list[Claim]:
        """In the order of `uses`, and within each use the least recently used first."""
        found = [claim for claim in self._claims if claim.use in uses]
        return sorted(found, key=lambda c: (uses.index(c.use), -c.idle_s, -c.age_s))


def _can_evict(claim: Claim, wanted: Claim) -> bool:
    if claim.use is Use.LOADING_FOR_NOBODY:
        return not wanted.for_batch  # or two batches would stop each other's loads for ever
    if claim.use is not Use.SERVING:
        return claim.use is Use.LEAVING
    if wanted.for_batch:
        return claim.idle_s >= IDLE_FOR_A_BATCH_S and claim.age_s >= IDLE_FOR_A_BATCH_S
    return claim.idle_s >= IDLE_S or claim.age_s >= claim.turn_s


def _fits_in_memory(wanted: Claim, others: list[Claim]) -> bool:
    """Whether the claim fits on its devices beside the others.

    Alone on a device it always counts as fitting, since a share can be an estimate.
    """
    taken: Counter[str] = Counter()
    for claim in others:
        taken.update(claim.shares)
    return all(
        taken[device] + share <= 1 + _ROUNDING
        for device, share in wanted.shares.items()
        if device in taken
    )
