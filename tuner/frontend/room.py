"""Refuses graphs that do not fit the GPU's memory, or whose checks do not fit the host's."""

import os

from hwparams.gpu import Gpu
from strategies.tasks.reference import working_bytes
from tuner.errors import InputError
from tuner.frontend.graph import Graph


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_room(graphs: list[Graph], gpu: Gpu) -> None:
    needed_mib = max(graph.least_memory_bytes for graph in graphs) >> 20
    if 0 < gpu.memory_mib < needed_mib:
        raise InputError(
            f"the model needs at least {needed_mib} MiB of device memory,"
            f" and {gpu.name} has {gpu.memory_mib} MiB"
        )
    host_mib = host_memory_bytes() >> 20
    for task in {task for graph in graphs for task in graph.tasks}:
        if (needed_mib := working_bytes(task.body) >> 20) > host_mib:
            raise InputError(
                f"checking the results of {task.name} needs about {needed_mib} MiB of host memory,"
                f" and this machine has {host_mib} MiB"
            )
