"""An engine on another machine beside a local one. The machines are network namespaces.

--ray-serve-python names a Python that has Ray Serve LLM, which is then measured too.
--simulated N measures instead what N engines that compute nothing cost the head.
"""

import json
import time
from dataclasses import replace

from common import run

from cluster import ADDRESS, Cluster
from servers import ROOT, START_TIMEOUT_S, Process, free_ports, tsvllm, wait_for


def bench(lab, server, *words):
    greedy = ["--extra-body", '{"temperature": 0}']
    done = tsvllm("bench", "--url", server.url, *greedy, *words, cwd=lab.folder)
    print(done.stdout)
    assert not done.returncode, done.stderr


def ray_serve(lab, cluster, python):
    env = {"RAY_worker_niceness": "0", "RAY_USAGE_STATS_ENABLED": "0", "VLLM_PLUGINS": ""}
    port, options = free_ports(), json.dumps(lab.config.engine)
    command = [python, ROOT / "benchmarks/ray_serve_peer.py", port, options]
    peer = lab.enter_context(Process(command, lab.folder / "ray-serve", port, cluster.env | env))
    wait_for(lambda: "The peer serves." in peer.output, what=lambda: peer.output[-3000:])
    return peer


def main(lab, rounds=6, ray_serve_python="", simulated=0):
    cluster = lab.enter_context(Cluster())
    cluster.env["PYTHONPATH"] = f"{ROOT / 'tests/support'}:{ROOT / 'handler'}"
    cluster.add(engines=simulated or 1).wait_until_joined()
    config = replace(lab.config, torchserve={"minWorkers": simulated or 1})
    config = config.with_engine(worker_cls="idle_worker.IdleWorker") if simulated else config
    remote = lab.serve(config, flags=["--ray", ADDRESS], env=cluster.env)
    wait_for(lambda: remote.metric("tsvllm_ready_replicas") == config.workers, START_TIMEOUT_S)
    if simulated:
        bench(lab, remote, "--load", f"{64 * simulated},4,400,{192 * simulated}")
        before = remote.cpu_s()
        time.sleep(10)
        print(f"When idle, the head takes {(remote.cpu_s() - before) / 10:.1%} of a core.")
        return
    peers = [lab.serve(env={"VLLM_HOST_IP": "127.0.0.1"})]
    peers += [ray_serve(lab, cluster, ray_serve_python)] if ray_serve_python else []
    loads = ["--load", "32,4,128,96", "--load", "1,4,1,30", "--rounds", rounds]
    bench(lab, remote, *loads, *(f"--against={peer.url}" for peer in peers))


if __name__ == "__main__":
    run(main)
