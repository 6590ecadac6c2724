"""Which devices each worker gets. No accelerator is here, so the tools that list them stand in."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from machines import A10, H100, T4, stand_in_cards
from tsvllm.config import Config, load_target
from tsvllm.config.options import parse_options
from tsvllm.deploy import packaging
from tsvllm.deploy.check import placement
from tsvllm.engine.options import probe
from tsvllm.errors import ConfigError
from tsvllm.system import machine
from tsvllm.system.machine import GIB
from tsvllm.worker.torchserve import devices


@pytest.fixture
def cards(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "has_option", lambda name: False)
    return partial(stand_in_cards, tmp_path, monkeypatch)


@pytest.fixture
def config(tmp_path):
    def config(name="m", top=None, kind="LlamaForCausalLM", **engine):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(f'{{"architectures": ["{kind}"]}}')
        return Config({"model": name} | engine, top or {}, folder=tmp_path)

    return config


@pytest.fixture
def worker(monkeypatch):
    """Runs `assign` as a new worker of a front end that has this environment, and gives its own."""

    def worker(config, gpu_id=None, given=None, **front_end):
        with monkeypatch.context() as patch:
            patch.setattr(devices.psutil.Process, "environ", lambda _: front_end)
            given = {"CUDA_VISIBLE_DEVICES": given} if given else {}
            patch.setattr(os, "environ", dict(os.environ) | front_end | given)
            devices.assign(config, gpu_id)
            return os.environ

    return worker


def place(*configs, warnings=None):
    warn = pytest.fail if warnings is None else warnings.append
    placed = placement.place(list(configs), machine.gpus(), warn)
    return [each.torchserve.get("deviceIds") for each in placed]


def test_workers_spread_over_the_cards_and_share_one_only_if_they_fit(cards, config):
    cards(H100, H100)
    chat = config("chat", {"minWorkers": 2}, gpu_memory_utilization=0.7)
    assert place(chat, config("small", gpu_memory_utilization=0.2)) == [[0, 1], [0]]
    with pytest.raises(ConfigError, match=r"GPU 0 \(H100\) add up to 1.63"):
        place(chat, config("large"))


def test_a_desktop_on_the_card_stops_only_a_release_that_needs_its_share(
    cards, config, monkeypatch
):
    cards("24576, 22323, 8.9, RTX 4090")
    with pytest.raises(ConfigError, match=r"in use already: 0\.09, m: 0\.92"):
        place(config())
    monkeypatch.setattr(placement, "has_option", lambda name: True)
    assert place(config()) == [[0]]
    assert place(config("a", gpu_memory_utilization=0.3), config("b")) == [[0], [0]]
    with pytest.raises(ConfigError, match="--on-demand"):
        place(config("a"), config("b"))


@pytest.mark.parametrize("first", [{"kind": "BertModel"}, {"kv_cache_memory_bytes": 1000}])
def test_an_engine_that_may_leave_its_share_unused_gives_only_a_warning(cards, config, first):
    cards(H100)
    warnings = []
    assert place(config("a", **first), config("b"), warnings=warnings) == [[0], [0]]
    assert "only if the earlier ones take less" in warnings[0]


def test_models_on_demand_may_each_use_the_whole_card(cards, config):
    cards("81559, 2000, 9.0, H100")
    on_demand = [replace(config(name), on_demand=True) for name in "abc"]
    assert place(*on_demand) == [[0]] * 3
    cards(H100)
    with pytest.raises(ConfigError, match=r"resident: 0\.50, a: 0\.92"):
        place(*on_demand, config("resident", gpu_memory_utilization=0.5))


def test_vllms_own_ways_to_name_devices_and_memory(cards, worker):
    def typed(words):
        return load_target("org/m", parse_options(words.split()))

    cards("81559, 2000, 9.0, H100", H100, H100)
    own = typed("-tp 2 --device-ids 1,2")
    assert place(own) == [None]
    assert "parallelLevel" not in packaging.with_torchserve_keys(own).torchserve
    assert "CUDA_VISIBLE_DEVICES" not in worker(own, 0)
    with pytest.raises(ConfigError, match="GPU 0"):
        place(typed("--device-ids 0"))
    cards("81559, 40000, 9.0, H100")
    assert place(typed("--device-memory-utilization 0.4 -dp 2 --data-parallel-rank 0")) == [[0]]


def test_an_outer_device_list_is_respected(cards, config, monkeypatch):
    cards(T4, A10, H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-2a,1")
    assert [gpu.name for gpu in machine.gpus()] == ["H100", "A10"]
    split = config(top={"parallelType": "custom", "parallelLevel": 2}, tensor_parallel_size=2)
    assert devices.choose(split, 0, "0,1", "2,3") == "2,3"
    assert devices.choose(split, 2, "2,3", None) == "2,3"
    assert devices.choose(config(), 1, "5,GPU-x", "5,GPU-x") == "GPU-x"
    assert devices.choose(config(tensor_parallel_size=2), 1, "2,3", "2,3") == "2,3"
    assert devices.choose(config(), 0, "", "") == ""
    assert devices.choose(config(), None, None, None) is None


def test_cuda_counts_the_cards_as_they_were_measured(cards, config, worker):
    cards(T4, H100)
    environment = worker(config(), 1)
    assert environment["CUDA_VISIBLE_DEVICES"] == "1"
    assert environment["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_each_replica_gets_a_mig_instance(cards, config, worker):
    cards("[N/A], [N/A], 9.0, H100", mig=2)
    two = config(top={"minWorkers": 2}, gpu_memory_utilization=0.9)
    assert place(two) == [[0, 1]]
    taken = [worker(two, 0)["CUDA_VISIBLE_DEVICES"] for _ in range(2)]
    assert taken == ["MIG-0abc", "MIG-1abc"]


def test_each_replica_gets_a_rocm_card(cards, config, worker, monkeypatch):
    cards()
    rocm = probe.Platform("rocm", "CUDA_VISIBLE_DEVICES", 4)
    monkeypatch.setattr(probe, "platform", lambda: rocm)
    two = config(top={"minWorkers": 2}, gpu_memory_utilization=0.9, tensor_parallel_size=2)
    assert place(two) == [[0, 1, 2, 3]]
    for expected in ("4,5", "6,7"):
        environment = worker(two, HIP_VISIBLE_DEVICES="4,5,6,7")
        assert environment["CUDA_VISIBLE_DEVICES"] == environment["HIP_VISIBLE_DEVICES"] == expected


NPU_PLUGIN = """
from vllm.platforms.interface import Platform, PlatformEnum

class Npu(Platform):
    _enum = PlatformEnum.OOT
    device_name, device_type, device_control_env_var = "npu", "cpu", "NPU_VISIBLE_DEVICES"
    device_count = staticmethod(lambda: 3)

def register():
    return "npu_plugin.Npu"
"""
PLACE_TWO = """
import sys
from tsvllm.config import Config
from tsvllm.deploy.check.placement import place
from tsvllm.system.machine import gpus
two = Config({"model": "m", "gpu_memory_utilization": 0.9}, {"minWorkers": 2})
print(place([two], gpus())[0].torchserve["deviceIds"], "vllm" in sys.modules)
"""


@pytest.mark.imports_vllm
def test_a_vendors_platform_is_asked_for_its_devices_in_another_process(tmp_path):
    (tmp_path / "npu_plugin").mkdir()
    (tmp_path / "npu_plugin" / "__init__.py").write_text(NPU_PLUGIN)
    (info := tmp_path / "npu_plugin-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: npu-plugin\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nnpu = npu_plugin:register\n")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": path, "VLLM_TARGET_DEVICE": "npu"}
    said = subprocess.check_output([sys.executable, "-c", PLACE_TWO], env=environment, text=True)
    assert said == "[0, 1] False\n"


@pytest.mark.parametrize(
    ("line", "folder", "limit_file", "key"),
    [
        ("0::/pod/app", "pod", "memory.max", "anon"),
        ("4:memory:/docker/unseen", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_is_its_ram(tmp_path, monkeypatch, line, folder, limit_file, key):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(f"{line}\n")
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "memory.stat").write_text(
        f"file {GIB // 2}\n{key} {GIB // 8}\nshmem {GIB // 8}\ntotal_shmem {GIB // 8}\n"
    )
    (tmp_path / folder / limit_file).write_text("max\n")
    assert machine.cpu().total_bytes > GIB
    (tmp_path / folder / limit_file).write_text(f"{GIB}\n")
    assert (machine.cpu().total_bytes, machine.cpu().free_bytes) == (GIB, GIB * 3 // 4)
