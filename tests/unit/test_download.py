"""The progress of a download, made by the hub's real client from a hub of our own."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

from hub import Hub
from servers import wait_for
from tsvllm.config import Config
from tsvllm.worker.download import Download

MB = 1_000_000
SHARDS = {"model-1-of-2.safetensors": 10, "model-2-of-2.safetensors": 30}


@pytest.mark.parametrize(
    ("lists_files", "shown"), [(True, r"█{15,19}░+ [34]\d of 40 MB"), (False, r"[34]\d MB")]
)
def test_a_download_shows_its_bytes_until_it_ends(tmp_path, monkeypatch, lists_files, shown):
    model, cache = tmp_path / "model", tmp_path / "cache"
    model.mkdir()
    for name, size in (SHARDS | {"another-format.bin": 3}).items():
        (model / name).write_bytes(bytes(size * MB))
    abandoned = cache / "models--org--m" / "blobs" / "abandoned.incomplete"
    abandoned.parent.mkdir(parents=True)
    abandoned.write_bytes(bytes(20 * MB))
    os.utime(abandoned, (0, 0))
    download = Download(Config({"model": "org/m", "download_dir": str(cache)}))

    def progress():
        download.update()
        return download.progress

    assert not progress()
    with ThreadPoolExecutor(1) as pool, Hub(model, list(SHARDS)[1], lists_files) as hub:
        client = huggingface_hub.HfApi(hub.url, token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", client.model_info)
        files = pool.map(
            lambda name: client.hf_hub_download("org/m", name, cache_dir=cache), SHARDS
        )
        wait_for(lambda: re.fullmatch(f"downloading org/m: {shown}", progress()), what=progress)
        hub.goes_on.set()
        assert len(list(files)) == 2
    assert not progress()
