import operator
import os
import subprocess
import sys
from functools import partial

import psutil
import pytest

from servers import assert_all_end
from tsvllm.system.processes import call_in_child

ORPHAN = """
import os, subprocess
from tsvllm.system.processes import end_with_parent
if os.fork():
    os.wait()
end_with_parent()
child = subprocess.Popen(["sleep", "600"])
print(flush=True)
child.wait()
"""


def test_a_call_in_a_child_gives_its_result_its_exception_or_its_death():
    assert call_in_child(os.getppid) == os.getpid()
    with pytest.raises(ZeroDivisionError):
        call_in_child(partial(operator.truediv, 1, 0))
    with pytest.raises(ChildProcessError, match=r"code 1\. Last words"):
        call_in_child(partial(sys.exit, "Last words"))


def test_a_process_and_its_children_end_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", ORPHAN], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 2
    assert_all_end(family)
