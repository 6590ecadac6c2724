"""Shows how far vLLM has got with downloading a model's weights from the Hugging Face hub.

vLLM downloads in the engine's process and turns the hub's progress bars off. So we watch the files
grow in the hub's cache, and ask the hub how large they will be.
"""

import logging
import re
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tsvllm.config import Config

log = logging.getLogger("tsvllm")

_LOG_EVERY_S = 5
_HUB_TIMEOUT_S = 5
_BAR_WIDTH = 20


class Download:
    def __init__(self, config: Config) -> None:
        from huggingface_hub import constants

        # Empty unless weights are arriving.
        self.progress = ""
        self._config = config
        cache = config.engine.get("download_dir") or constants.HF_HUB_CACHE
        self._blobs = Path(cache, f"models--{config.model.replace('/', '--')}", "blobs")
        self._began = time.time()
        self._logged_at = 0.0

    def update(self) -> None:
        """This blocks, since it reads the disk and may ask the hub."""
        done: dict[str, int] = {}
        arriving = []
        with suppress(OSError):  # a file is renamed when it is whole, and the next update sees that
            for file in self._blobs.iterdir():
                digest, found = file.name.partition(".")[0], file.stat()
                is_partial = file.suffix == ".incomplete"
                # A download that was killed leaves its partial file behind.
                if not is_partial or found.st_mtime >= self._began:
                    done[digest] = max(found.st_size, done.get(digest, 0))
                    arriving += [digest] * is_partial
            self.progress = self._describe(arriving, done) if arriving else ""
        if self.progress and time.monotonic() - self._logged_at > _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            log.info(self.progress)

    def _describe(self, arriving: list[str], done: dict[str, int]) -> str:
        files, name = self._hub_files, self._config.model
        # A repository may have its weights in several formats. Shards differ only in their numbers.
        formats = {files[digest][0] for digest in arriving if digest in files}
        sizes = {digest: size for digest, (form, size) in files.items() if form in formats}
        if not (total := sum(sizes.values())):
            return f"downloading {name}: {sum(done.values()) / 1e6:,.0f} MB"
        have = sum(done.get(digest, 0) for digest in sizes)
        bar = ("█" * (_BAR_WIDTH * have // total)).ljust(_BAR_WIDTH, "░")
        return f"downloading {name}: {bar} {have / 1e6:,.0f} of {total / 1e6:,.0f} MB"

    @cached_property
    def _hub_files(self) -> dict[str, tuple[str, int]]:
        """Each large file's path without its numbers, and its size, by the digest of its blob."""
        from huggingface_hub import model_info

        options = self._config.engine
        try:
            listed = model_info(
                self._config.model,
                revision=options.get("revision"),
                token=options.get("hf_token"),
                files_metadata=True,
                timeout=_HUB_TIMEOUT_S,
            )
        except Exception:
            return {}  # a mirror may serve files and list none, and then there is no total
        return {
            file.lfs.sha256: (re.sub(r"\d+", "", file.rfilename), file.lfs.size)
            for file in listed.siblings or ()
            if file.lfs
        }
