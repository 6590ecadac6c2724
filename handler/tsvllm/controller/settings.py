"""The settings of a server that hold for every model, also for one that is added later."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tsvllm.config import Config
from tsvllm.config.server_file import ServerFile


@dataclass
class Settings:
    model_store: Path
    # Only the server's user can enter this folder. It has our sockets, and commands' configs.
    private_folder: Path
    on_demand: bool = False
    access_log: bool = False
    max_loaded: int = 0  # 0 is no limit
    allows_changes: bool = True
    ray: str | None = None
    file: ServerFile | None = None
    refused_edit: str = ""  # why the file, as it stands, is not wholly in force
    log: Path = Path(os.devnull)

    def apply(self, config: Config) -> Config:
        """The config as this server runs it."""
        config = self.file.apply(config) if self.file else config
        return replace(
            config,
            on_demand=config.on_demand or self.on_demand,
            access_log=config.access_log or self.access_log,
        )
