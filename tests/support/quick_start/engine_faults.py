"""A vLLM plugin with which a test makes a real engine die at an exact token.

A request whose `max_tokens` is POISON kills every engine that it runs on. For the others, a test
leaves a file in the folder that TSVLLM_TEST_FAULTS names: `kill-N` kills the engine once, when a
running request has N tokens. While a file `hold` is there, a new engine does not finish its start.
Each process that imports vLLM adds a line to the file `imports` there.
While a file `no-resuming` is there, a request that comes with tokens crashes the engine.
"""

import os
import signal
import time
from contextlib import suppress
from functools import wraps
from pathlib import Path

POISON = 666


def _mend_triton_interpreter():
    """It gives a comparison the type of its operands, which vLLM's kernel for drafts trips over."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def typed(*args):
        result = binary_op(*args)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    InterpreterBuilder.binary_op = typed


def install():
    if not (folder := os.environ.get("TSVLLM_TEST_FAULTS")):
        return
    with Path(folder, "imports").open("a") as imports:
        print(os.getpid(), file=imports)
    if os.environ.get("TRITON_INTERPRET"):
        _mend_triton_interpreter()
    from vllm.v1.core.sched.scheduler import Scheduler

    schedule, initialize = Scheduler.schedule, Scheduler.__init__
    add_request = Scheduler.add_request

    def wait_and_initialize(scheduler, *args, **kwargs):
        while Path(folder, "hold").exists():
            time.sleep(0.05)
        initialize(scheduler, *args, **kwargs)

    @wraps(add_request)
    def add_or_die(scheduler, request):
        if request.num_output_tokens and Path(folder, "no-resuming").exists():
            raise ValueError("resumed")
        add_request(scheduler, request)

    @wraps(schedule)
    def schedule_or_die(scheduler, *args, **kwargs):
        output = schedule(scheduler, *args, **kwargs)
        if any(request.max_tokens == POISON for request in scheduler.running):
            raise ValueError("poisoned")
        most = max((request.num_output_tokens for request in scheduler.running), default=-1)
        for order in Path(folder).glob("kill-*"):
            if most >= int(order.name.removeprefix("kill-")):
                with suppress(FileNotFoundError):
                    order.unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
        return output

    Scheduler.schedule, Scheduler.__init__ = schedule_or_die, wait_and_initialize
    Scheduler.add_request = add_or_die
