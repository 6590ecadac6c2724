"""The process of an engine on another machine. It makes the call that vLLM meant for a child."""

import io
import multiprocessing
import os
import pickle
import sys

from tsvllm.engine.hosts import sockets
from tsvllm.engine.inside import faults
from tsvllm.engine.lifecycle import forking
from tsvllm.system import forks


def main(lifeline: int) -> None:
    forks.die_with_writer(lifeline)
    pickles = io.BytesIO(pickle.load(sys.stdin.buffer))
    # Our plugin patches vLLM once this variable is set. As in a worker, the fork server must be
    # made before that, so that its forks begin with an unpatched vLLM.
    mailbox = os.environ.pop(faults.VARIABLE)
    forking.enable()
    os.environ[faults.VARIABLE] = mailbox
    forking.prepare_engine_process()
    sockets.follow(pickle.load(pickles))
    multiprocessing.current_process().name = "EngineCore"
    try:
        pickle.load(pickles)()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)  # vLLM's threads would hold up a plain exit


if __name__ == "__main__":
    main(int(sys.argv[1]))
