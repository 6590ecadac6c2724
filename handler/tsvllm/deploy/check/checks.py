"""`tsvllm check`: everything that can be known about a config without loading weights."""

from pathlib import Path
from typing import Any

from tsvllm.config import ENGINE, Config
from tsvllm.config.rbln import read_compiled
from tsvllm.config.text import read_json_object
from tsvllm.deploy.check import memory, model_folder, npu, placement
from tsvllm.deploy.check.report import Report
from tsvllm.deploy.package import packaging
from tsvllm.deploy.serve import java
from tsvllm.engine import vllm_args
from tsvllm.engine.releases import installed_vllm
from tsvllm.system import machine


def check(config: Config, report: Report) -> None:
    with report.step():
        vllm_args.parse(config)
        report.notes.append(f"vLLM {installed_vllm()} accepts the options")
    with report.step():
        java.find_java()
    with report.step():
        packaging.with_torchserve_keys(config)
        _check_torchserve_keys(config, report)
    for path in (config.entry, *config.extra_files):
        if path and not config.find(path):
            report.errors.append(f"there is no file '{path}' (looked in {config.folder})")
    with report.step():
        model_folder.check_files(config)
        _check_device(config, report)


def _check_torchserve_keys(config: Config, report: Report) -> None:
    missing = ["asyncCommunication"] if "asyncCommunication" not in config.torchserve else []
    if "minWorkers" in config.torchserve and "maxWorkers" not in config.torchserve:
        missing.append("maxWorkers")
    if missing and config.source:
        keys = " and ".join(missing)
        report.notes.append(f"`serve` and `package` fill in {keys}; the stock archiver would not")


def _check_device(config: Config, report: Report) -> None:
    folder = config.find(config.engine["model"])
    if folder and (compiled := read_compiled(folder)):
        npu.assess(config, compiled, report)
        return
    model = _model_description(config, folder, report)
    if machine.has_other_accelerator():
        report.notes.append("no memory estimate: only NVIDIA GPUs and the CPU can be read")
        return
    gpus = machine.gpus()
    device = gpus[0] if gpus else machine.cpu()
    with report.step():
        cards = placement.place([config], gpus)[0].torchserve.get("deviceIds")
        device = gpus[cards[0]] if gpus and cards else device
    if model is not None:
        stored = model_folder.stored_size(folder) if folder and folder.is_dir() else (0, 0)
        memory.assess(config, model, stored, device, report)


def _model_description(
    config: Config, folder: Path | None, report: Report
) -> dict[str, Any] | None:
    if folder:
        file = folder / "config.json"
        return read_json_object(file) if file.is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    name = config.engine["model"]
    try:
        file = Path(hf_hub_download(name, "config.json", revision=config.engine.get("revision")))
    except Exception as error:
        problem = (
            f"'{name}' is not a folder in {config.folder}, and the hub did not give its config.json"
        )
        message = str(config.error(f"{problem} ({type(error).__name__})", *ENGINE, "model"))
        # Anything else may be this moment's network.
        is_certain = isinstance(error, (GatedRepoError, RepositoryNotFoundError, ValueError))
        (report.errors if is_certain or "/" not in name else report.warnings).append(message)
        return None
    return read_json_object(file)
