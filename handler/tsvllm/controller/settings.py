"""The settings of a server that hold for every model, also for one that is added later."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tsvllm.config import Config
from tsvllm.config.server_file import ServerFile


@dataclass
class Settings:
    model_store: Path
    # Only the server's user can enter this folder. It has our sockets, and commands' configs.
    private_folder: Path
    max_loaded: int = 0  # 0 is no limit
    allows_changes: bool = True
    ray: str | None = None
    # A server with no file gets an empty one, which carries the flags that apply to every model.
    file: ServerFile = field(default_factory=lambda: ServerFile(Path()))
    refused_edit: str = ""  # why the latest edit of the server's file has not fully taken effect
    log: Path = Path(os.devnull)

    def apply(self, config: Config) -> Config:
        """The config as this server runs it."""
        return self.file.apply(config)
