"""A vLLM plugin for tests in which how an engine starts is not the subject. See `servers.SPAWN`.

Each process that vLLM spawns imports it anew, which is most of the time that a test takes. On the
CPU it ignores its own variable for forking instead.
"""

import multiprocessing
import os


def install():
    if not os.environ.get("TSVLLM_TEST_FORK"):
        return
    from vllm.model_executor.models import registry

    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: forking
    registry._run_in_subprocess = lambda inspect_model: inspect_model()
