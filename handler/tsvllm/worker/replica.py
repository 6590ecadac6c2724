"""What this worker serves: one model's config, its service, and the engines beneath that."""

from pathlib import Path

from tsvllm import keys
from tsvllm.config import Config
from tsvllm.engine.hosts.base import Needs
from tsvllm.engine.hosts.choice import choose_host
from tsvllm.engine.inside import faults, plugin
from tsvllm.engine.inside.figures import Figures
from tsvllm.engine.lifecycle import startup_plan
from tsvllm.engine.lifecycle.connector import EngineIds
from tsvllm.engine.lifecycle.launcher import Launcher
from tsvllm.engine.lifecycle.sleep import Sleep, choose_sleep_mode
from tsvllm.engine.lifecycle.supervisor import Supervisor
from tsvllm.engine.options import build
from tsvllm.engine.service import Service
from tsvllm.protocol import State
from tsvllm.system.device_queue import DeviceQueue
from tsvllm.worker.pipeline.metrics import Metrics


class Replica:
    def __init__(self, name: str, version: str, config: Config, lock_folder: Path) -> None:
        """Imports vLLM and checks its options, but starts no engine."""
        self.name = name
        self.version = version
        self.config = config
        self.key_digests = keys.digests_from_environment()  # before they are hidden from vLLM
        self.metrics = Metrics(config.served_names[0])
        mailbox = faults.Mailbox()
        plugin.enable()
        plugin.register()  # vLLM loaded its plugins before the mailbox was there
        args = build.engine_arguments(config)
        self.service = Service(config, args)
        choose_sleep_mode(config, args, self.service.features)
        startup_plan.note_options(config, args)
        self.host = choose_host(config, Needs.of(config, args), mailbox, lock_folder)
        queue = DeviceQueue(lock_folder)
        sleep = Sleep(config, args, self.service.features, queue)
        ids = EngineIds(config, args)
        self.launcher = Launcher(config, self.service, self.host, queue, sleep, ids)
        self.supervisor = Supervisor(config, self.launcher, sleep, self.service)
        self.metrics.follow(lambda: self.figures)
        self.rebuilds = 0
        self._previous = self.supervisor.state
        self.supervisor.lifecycle.listeners.append(self._state_changed)

    @property
    def figures(self) -> Figures:
        engine = self.supervisor.engine
        return engine.figures if engine and self.supervisor.state is not State.ASLEEP else Figures()

    def require_health(self) -> None:
        """Raises unless a request could be served now, or would load the model."""
        state = self.supervisor.state
        is_down = state in (State.REBUILDING, State.FAILED)
        if state is not State.READY and (is_down or not self.config.on_demand):
            raise self.supervisor.gate.refusal()

    def _state_changed(self) -> None:
        previous, self._previous = self._previous, self.supervisor.state
        self.service.host_cache.note_death(self.supervisor.lifecycle.cause)
        if previous is State.REBUILDING and self.supervisor.state is not State.FAILED:
            self.rebuilds += 1
            self.metrics.rebuilds.inc()
