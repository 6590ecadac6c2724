"""What this worker serves: one model's config, its service, and the engines beneath that."""

from collections.abc import Callable
from pathlib import Path

from tsvllm import keys
from tsvllm.config import Config
from tsvllm.engine.launcher import Launcher
from tsvllm.engine.lifecycle.supervisor import Supervisor
from tsvllm.protocol import State
from tsvllm.worker.pipeline.metrics import Metrics


class Replica:
    def __init__(self, name: str, version: str, config: Config, lock_folder: Path) -> None:
        """Imports vLLM and checks its options, but starts no engine."""
        self.name = name
        self.version = version
        self.config = config
        self.key_digests = keys.digests_from_environment()  # before the launcher hides the keys
        self.metrics = Metrics(config.served_names[0])
        self.launcher = Launcher(config, lock_folder)
        self.service = self.launcher.service
        self.supervisor = Supervisor(config, self.launcher, self.service)
        self.service.on_death = self.supervisor.look_now
        # Tells the plugin of a change, if there is a plugin.
        self.announce: Callable[[], None] = lambda: None
        self.rebuilds = 0
        self._previous = self.supervisor.state
        self.supervisor.lifecycle.listeners.append(self._state_changed)
        self.supervisor.gate.on_first_waiter.append(lambda: self.announce())  # noqa: PLW0108

    def require_health(self) -> None:
        """Raises unless a request could be served now, or would load the model."""
        state = self.supervisor.state
        is_down = state in (State.REBUILDING, State.FAILED)
        if state is not State.READY and (is_down or not self.config.on_demand):
            raise self.supervisor.gate.refusal()

    def _state_changed(self) -> None:
        previous, self._previous = self._previous, self.supervisor.state
        if previous is State.REBUILDING and self.supervisor.state is not State.FAILED:
            self.rebuilds += 1
            self.metrics.rebuilds.inc()
        self.announce()
