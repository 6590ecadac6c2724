"""A vLLM worker that computes nothing, so that a few cores can play many engines.

Name it with `worker_cls: idle_worker.IdleWorker`. Prompts must be short enough for one step.
"""

import time

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

STEP_S, TOKEN = 0.02, 1000


class IdleWorker(CPUWorker):
    def execute_model(self, step):
        ids = list(step.num_scheduled_tokens)
        time.sleep(STEP_S if ids else 0)
        return ModelRunnerOutput(
            ids, {each: n for n, each in enumerate(ids)}, [[TOKEN] for _ in ids]
        )
