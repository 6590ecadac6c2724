"""Ray Serve LLM on one machine, for `cluster_run.py`. It needs a Python of its own.

usage: python ray_serve_peer.py PORT VLLM_OPTIONS_AS_JSON
"""

import json
import signal
import sys

import ray
from ray import serve
from ray.serve.llm import LLMConfig, build_openai_app

options = json.loads(sys.argv[2])
model = {"model_id": options.pop("served_model_name")[0], "model_source": options.pop("model")}
config = LLMConfig(
    model_loading_config=model,
    accelerator_config={"kind": "cpu"},
    engine_kwargs=options | {"distributed_executor_backend": "uni"},
)
ray.init("local", num_cpus=8, include_dashboard=False, object_store_memory=80_000_000)
serve.start(http_options={"port": int(sys.argv[1])})
serve.run(build_openai_app({"llm_configs": [config]}))
print("The peer serves.", flush=True)
signal.pause()
