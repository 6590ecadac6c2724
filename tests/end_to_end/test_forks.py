"""One import of vLLM serves a whole server, and the server outlives each process that forks."""

import os
from pathlib import Path

import pytest

from servers import (
    Server,
    assert_all_end,
    wait_for,
    write_config,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    """As users start it, with a process for the model. vLLM has never seen this architecture."""
    folder = tmp_path_factory.mktemp("forks")
    env = dict.fromkeys(["VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_CPU_OMP_THREADS_BIND"])
    env |= {"TSVLLM_TEST_FAULTS": str(folder), "VLLM_CACHE_ROOT": str(folder / "cache")}
    # vLLM binds as it does by itself on two sockets. This `numactl` binds nothing, so we must.
    (folder / "numactl").write_text('#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done; exec "$@"')
    (folder / "numactl").chmod(0o755)
    env["PATH"] = f"{folder}:{os.environ['PATH']}"
    options = {"numa_bind": True, "numa_bind_nodes": [0], "kv_offloading_size": 0.1}
    config = write_config(folder / "tiny.yaml", tiny_model, **options)
    with Server(folder, config, env=env) as server:
        server.expected = text(server.wait_ready())
        yield server


def text(server):
    return server.complete().json()["choices"][0]["text"]


def imports(server):
    return len((server.folder / "imports").read_text().split())


def kill_and_serve(server, victim, family):
    victim.kill()
    assert_all_end([victim, *family])
    assert text(server) == server.expected


def test_a_start_a_rebuild_and_a_new_worker_import_vllm_once_in_all(server):
    assert list((server.folder / "cache" / "modelinfos").iterdir())
    kill_and_serve(server, server.engine, server.engine.children(recursive=True))
    kill_and_serve(server, server.worker, server.worker.children(recursive=True))
    assert len(server.named("VLLM::Worker")) == 1
    assert imports(server) == 1
    assert "not forked" not in server.log
    assert " bind:0 " in Path(f"/proc/{server.engine.pid}/numa_maps").read_text()


def test_a_killed_engine_leaves_no_shared_memory_and_the_next_has_a_host_cache(server):
    files = [Path(each.path) for each in server.engine.open_files() if "/dev/shm/" in each.path]
    assert files
    kill_and_serve(server, server.engine, server.engine.children(recursive=True))
    assert not any(map(Path.exists, files))
    assert server.describe("tiny")["features"]["host_cache"] is True


def test_a_frozen_worker_dies_with_its_stand_in(server):
    worker, [stand_in] = server.worker, server.named("stand_in")
    worker.suspend()
    kill_and_serve(server, stand_in, [worker, *worker.children(recursive=True)])


def test_the_server_outlives_its_fork_servers_and_leaves_no_orphan(server):
    worker, [forks] = server.worker, server.named("fork server for workers")
    family = [worker, *worker.children(recursive=True)]
    kill_and_serve(server, forks, [])
    assert worker.is_running()
    kill_and_serve(server, worker, family)
    assert imports(server) == 2

    engine, family = server.engine, server.family()
    kill_and_serve(server, engine.parent(), [])
    engine.kill()
    wait_for(lambda: "engines are spawned and not forked" in server.log)
    family += server.family()
    server.process.kill()
    assert_all_end(family)
