"""`tsvllm check`: everything that can be known about a config without loading weights."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from tsvllm.config import ENGINE, Config
from tsvllm.config.rbln import read_compiled
from tsvllm.deploy import conflicts, java, packaging
from tsvllm.deploy.check import memory, model_source, npu, placement
from tsvllm.deploy.check.report import Report
from tsvllm.engine import parsers
from tsvllm.engine.lifecycle.drafts import has_own_speculation
from tsvllm.engine.options import vllm_args
from tsvllm.engine.options.model_sizes import model_sizes
from tsvllm.engine.options.releases import installed_vllm
from tsvllm.errors import TsvllmError
from tsvllm.system import machine
from tsvllm.system.machine import GIB, Device
from tsvllm.system.processes import call_in_child


def check(configs: list[Config], report: Report, max_loaded: int = 0) -> None:
    """Checks each model, and that one server can hold them all."""
    with report.step():
        java.find_java()
    with report.step():
        conflicts.check(configs, max_loaded)
    report.warnings += conflicts.missing_fallbacks(configs, [n for c in configs for n in c.names])
    gpus, placed = machine.gpus(), configs
    with report.step():
        placed = placement.place(configs, gpus, report.warnings.append)
    ram = []
    for config, on_devices in zip(configs, placed, strict=True):
        own = Report()
        ram.append(config.workers * _check_model(config, _device(on_devices, gpus), own))
        report.add(own, config.served_names[0], is_one_of_many=len(configs) > 1)
    _check_ram(configs, ram, report)


def _device(config: Config, gpus: list[Device]) -> Device | None:
    """The first device that the model would use, or None if its memory cannot be read."""
    if not gpus:
        return machine.cpu() if machine.runs_on_cpu() else None
    first = next((index for index in placement.named_devices(config) if index < len(gpus)), 0)
    return gpus[first] if gpus[first].total_bytes else None


def _check_model(config: Config, device: Device | None, report: Report) -> int:
    """Returns about how many bytes of RAM one replica takes."""
    args = None
    with report.step():
        if config.remote:
            config.remote_key()
            report.notes.append(f"requests go to {config.remote.url}, which was not called")
        else:
            args = vllm_args.parse(config)
            report.notes.append(f"vLLM {installed_vllm()} accepts the options")
    with report.step():
        packaging.with_torchserve_keys(config)
        _check_torchserve_keys(config, report)
    files = filter(None, (config.entry, *config.extra_files))
    missing = [path for path in files if not config.find(path)]
    report.errors += [f"there is no file '{path}' (looked in {config.folder})" for path in missing]
    if config.entry and not missing:
        with report.step():
            _check_handler(config)
            report.notes.append("the handler's hooks can be called")
    if config.remote:
        return 0
    with report.step():
        is_found, name = model_source.check_model(config), config.engine["model"]
        folder = config.find(name)
        if folder and (compiled := read_compiled(folder)):
            npu.assess(config, compiled, report)
        elif not is_found:
            problem = f"'{name}' is not a folder in {config.folder}, and the hub did not answer"
            # Nearly every hub id has a slash, so a word without one is a folder that is missing.
            findings = report.warnings if "/" in name else report.errors
            findings.append(str(config.error(problem, *ENGINE, "model")))
        elif not (folder or model_source.is_hub_id(config)):
            report.notes.append(f"no memory estimate: '{name}' is fetched when the engine starts")
        elif args:
            return _describe(config, args, device, report)
    return 0


def _describe(
    config: Config, args: argparse.Namespace, device: Device | None, report: Report
) -> int:
    """Reports what vLLM makes of the model. Returns about how many bytes of RAM a replica takes."""
    try:
        sizes = model_sizes(args)
    except TsvllmError:
        raise
    except Exception as error:  # such as a file that it could not fetch
        report.warnings.append(f"vLLM could not describe the model: {error}"[:600])
        return 0
    try:
        report.notes += parsers.describe_choices(config, args)
    except Exception as error:  # such as a folder that has no tokenizer yet
        report.notes.append(f"no tool or reasoning parser could be looked for: {error}"[:300])
    if sizes.has_mtp_heads and not has_own_speculation(args):
        flag = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"""
        report.notes.append(f"the model has MTP heads; to draft with them, pass {flag}")
    if device:
        return memory.assess(config, sizes, device, report)
    report.notes.append("no memory estimate: only whole NVIDIA GPUs and RAM can be read")
    return 0


def _check_handler(config: Config) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "package")
        packaging.package(config, folder, "check")
        try:
            call_in_child(partial(packaging.check_hooks, folder))
        except (TsvllmError, ChildProcessError) as error:
            raise config.error(str(error), "handler", "entry") from None


def _check_ram(configs: list[Config], needs: list[int], report: Report) -> None:
    if len(configs) == 1 and configs[0].workers == 1 and not configs[0].standby:
        return  # the model's own memory estimate has covered this already
    pairs = list(zip(configs, needs, strict=True))
    total = sum(need for config, need in pairs if not config.on_demand)
    total += max((need for config, need in pairs if config.on_demand), default=0)
    if total > (ram := machine.cpu()).free_bytes:
        report.warnings.append(
            f"all engines together, standbys included, take about {total / GIB:.1f} GiB, and "
            f"{ram.free_bytes / GIB:.1f} GiB of {ram.name} is free. This is an estimate."
        )


def _check_torchserve_keys(config: Config, report: Report) -> None:
    missing = ["asyncCommunication"] if "asyncCommunication" not in config.torchserve else []
    if "minWorkers" in config.torchserve and "maxWorkers" not in config.torchserve:
        missing.append("maxWorkers")
    if missing and config.source:
        keys = " and ".join(missing)
        report.notes.append(f"`serve` and `package` fill in {keys}; the stock archiver would not")
