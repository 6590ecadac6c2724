"""The states of one replica, and the legal moves between them."""

from collections.abc import Callable

from tsvllm.protocol import State

MOVES: dict[State, set[State]] = {
    State.UNLOADED: {State.LOADING},
    State.ASLEEP: {State.LOADING, State.UNLOADED},
    State.LOADING: {State.READY, State.FAILED},
    State.READY: {State.REBUILDING, State.DRAINING},
    State.DRAINING: {State.ASLEEP, State.UNLOADED, State.REBUILDING, State.READY},
    State.REBUILDING: {State.READY, State.DRAINING, State.FAILED},
    State.FAILED: {State.UNLOADED, State.REBUILDING},
}


class IllegalMove(Exception):
    pass


class Lifecycle:
    def __init__(self) -> None:
        self.state = State.UNLOADED
        self.cause = ""
        self.listeners: list[Callable[[], None]] = []

    def move(self, state: State, cause: str = "") -> None:
        if state not in MOVES[self.state]:
            raise IllegalMove(f"{self.state.value} cannot become {state.value}")
        self.state, self.cause = state, cause
        for listener in self.listeners:
            listener()
