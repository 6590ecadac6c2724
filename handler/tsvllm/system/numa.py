"""Does for a forked process what `numactl` does for a new one, through the same library."""

import ctypes
import ctypes.util

_OPTIONS = {"--physcpubind", "--cpunodebind", "--membind", "--preferred", "--preferred-many"}


def can_bind(numactl_arguments: str) -> bool:
    options = {word.partition("=")[0] for word in numactl_arguments.split()}
    return bool(options and options <= _OPTIONS and ctypes.util.find_library("numa"))


def bind(numactl_arguments: str) -> None:
    """Binds this thread, and the threads and processes that it starts from now on.

    Nothing is checked here, since vLLM has already tried these arguments with `numactl`.
    """
    numa = ctypes.CDLL("libnuma.so.1")
    cpus, nodes = numa.numa_parse_cpustring_all, numa.numa_parse_nodestring_all
    cpus.restype = nodes.restype = ctypes.POINTER(ctypes.c_void_p)
    for word in numactl_arguments.encode().split():
        match word.split(b"="):
            case [b"--physcpubind", value]:
                numa.numa_sched_setaffinity(0, cpus(value))
            case [b"--cpunodebind", value]:
                numa.numa_run_on_node_mask_all(nodes(value))
            case [b"--membind", value]:
                numa.numa_set_membind(nodes(value))
            case [b"--preferred", value]:
                numa.numa_set_preferred(int(value))
            case [b"--preferred-many", value]:
                numa.numa_set_preferred_many(nodes(value))
