"""A vLLM CPU worker whose steps take a set time, so that a busy machine gives steady figures.

Name it with `worker_cls: paced_worker.PacedWorker`, with this folder on PYTHONPATH. The scheduler,
the model and the server around it stay real. docs/performance.md has the run that uses it.
"""

import time

from vllm.v1.worker.cpu_worker import CPUWorker

STEP_S, REQUEST_S, TOKEN_S = 0.05, 0.0005, 0.0001


class PacedWorker(CPUWorker):
    due = 0.0

    def execute_model(self, step):
        now = time.monotonic()
        output = super().execute_model(step)
        if tokens := step.total_num_scheduled_tokens:
            # Counting from the last step's end hides the time that the scheduler took since.
            start = self.due if now - self.due < STEP_S else now
            self.due = (
                start + STEP_S + REQUEST_S * len(step.num_scheduled_tokens) + TOKEN_S * tokens
            )
            time.sleep(max(0, self.due - time.monotonic()))
        return output
