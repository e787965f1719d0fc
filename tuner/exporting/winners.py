"""A task's winning trial as a bundle takes it: the very binaries that were checked."""

import re
import zlib
from dataclasses import dataclass

from hwparams.gpu import Gpu
from logs.records import Trial
from logs.store import Log
from strategies.interface import PackedWeight
from strategies.registry import STRATEGIES
from strategies.tasks.task import Task
from tuner.compiler.binary import Compiled
from tuner.errors import InputError


@dataclass(frozen=True)
class Winner:
    compiled: Compiled
    packed: dict[str, PackedWeight]
    """By the names of their buffers."""
    stems: list[str]
    """What the files of each kernel are named, but for their suffixes."""


def winner_of(task: Task, trial: Trial, gpu: Gpu, log: Log) -> Winner:
    try:
        compiled = Compiled.from_bytes(log.binary(trial.binary_sha256 or ""))
    except (zlib.error, ValueError, LookupError, TypeError):
        compiled = None
    if not compiled or compiled.sha256 != trial.binary_sha256:
        raise InputError(f"the log is damaged: the code of {task.name} is not what was checked")
    packed = STRATEGIES[trial.strategy].weights(task, gpu, trial.knobs)
    name = re.sub(r"\W", "_", task.name)
    return Winner(
        compiled=compiled,
        packed={weight.buffer.name: weight for weight in packed},
        stems=[f"{name}.{number}" for number in range(len(compiled.kernels))],
    )
