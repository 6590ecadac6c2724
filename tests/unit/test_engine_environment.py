"""What an engine's process takes over from the one that starts it."""

import os
import subprocess
import sys

import pytest

from tsvllm.engine.hosts.cluster import shared_variables
from tsvllm.system import numa

CORES = sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("arguments", "cores", "policy"),
    [
        (f"--physcpubind={CORES[-1]} --preferred=0", CORES[-1:], "prefer:0"),
        (f"--physcpubind={CORES[0]} --membind=0", CORES[:1], "bind:0"),
    ],
)
def test_a_fork_is_bound_as_by_numactl(arguments, cores, policy):
    assert numa.can_bind(arguments) and not numa.can_bind(f"{arguments} --interleave=all")
    code = f"""
import os, tsvllm.system.numa as numa
numa.bind({arguments!r})
print(sorted(os.sched_getaffinity(0)), open("/proc/self/numa_maps").read().split()[1])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{cores} {policy}\n"


def test_a_remote_engine_gets_the_heads_settings_and_not_its_devices(monkeypatch):
    settings = "NCCL_P2P_DISABLE PYTORCH_CUDA_ALLOC_CONF CUDA_LAUNCH_BLOCKING UCX_TLS HF_TOKEN OURS"
    of_the_head = "CUDA_VISIBLE_DEVICES NCCL_SOCKET_IFNAME VLLM_HOST_IP HF_HOME TRITON_CACHE_DIR"
    for name in (*settings.split(), *of_the_head.split(), "TEAM_FLAG"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", "OTHER, OURS")
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "TEAM_")
    assert shared_variables().keys() >= {*settings.split(), "TEAM_FLAG"}
    assert not shared_variables().keys() & of_the_head.split()
