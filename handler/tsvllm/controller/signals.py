"""Notes the signals that ask a command to stop, so that it stops where it can do so cleanly."""

import signal

from tsvllm.errors import TsvllmError


class Interrupted(TsvllmError):
    def __init__(self, by: signal.Signals) -> None:
        super().__init__(f"interrupted by {by.name}")
        self.by = by
        self.exit_code = 128 + by


class Signals:
    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.received.append(signal.Signals(number))

    def check(self) -> None:
        if self.received:
            raise Interrupted(self.received[0])
