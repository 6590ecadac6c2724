"""Stand-ins for hardware, and for weights too large to fetch."""

import json
import os

from tsvllm.system import machine

H100, A10, T4 = "81559, 81000, 9.0, H100", "23028, 22700, 8.6, A10", "15360, 15000, 7.5, T4"


def stand_in_cards(folder, monkeypatch, *rows, mig=0):
    """An nvidia-smi that lists these cards, and `mig` instances of the first."""
    tool = folder / "bin" / "nvidia-smi"
    tool.parent.mkdir(exist_ok=True)
    listing = [f"echo '  MIG 3g.40gb  Device  {n}: (UUID: MIG-{n}abc)'" for n in range(mig)]
    query = [f"echo '{index}, GPU-{index}abc, {row}'" for index, row in enumerate(rows)]
    lines = ["#!/bin/sh", 'if [ "$1" = -L ]; then', *listing, "exit", "fi", *query]
    tool.write_text("\n".join(lines))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "runs_on_cpu", lambda: False)


def write_header(file, **bytes_by_dtype):
    """A safetensors file of that size, which takes no room on the disk."""
    header, end = {}, 0
    for dtype, size in bytes_by_dtype.items():
        header[dtype] = {"dtype": dtype, "shape": [1], "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + end)
