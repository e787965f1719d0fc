"""What goes into the log and comes out of it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Setup:
    """Everything besides the schedule that a latency depends on."""

    arch: str
    gpu: dict[str, Any]
    measured: bool
    evicted_bytes: int
    """How much was read between two samples, to leave the cache as cold as in the model."""
    gfx_override: str
    compiler: str
    preferred_strategy: str
    """Only a label, which keeps other searches' trials from winning: empty for a free search, else
    a strategy's name or a rebuild's digest. The run's options say which it is."""

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class TaskEntry:
    """A task as part of one model."""

    key: str
    name: str
    weight: int
    flops: int
    roofline_us: float
    rejected: dict[str, int]
    """Candidates that were turned away before compiling, by rule."""
    definition: Any = field(default=None, compare=False, repr=False)
    """What it computes. It is stored, but comes back only in a Lesson."""


@dataclass(frozen=True)
class Budget:
    """A run ends at whichever limit comes first."""

    trials: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Outline:
    """What a run records of its model only so that people can recognise it. Older runs have an
    empty one."""

    precision: str | None = None
    """That of most of its arithmetic, such as fp16."""
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    """Of every input, whether the user or the model gave them."""
    nodes: dict[str, list[str]] = field(default_factory=dict)
    """By the key of a task, the model's nodes whose work it does."""


@dataclass(frozen=True)
class Run:
    model: str
    model_sha256: str
    options: dict[str, Any]
    setup: Setup
    tasks: list[TaskEntry]
    budget: Budget
    stopped: str | None = None
    id: int = 0
    outline: Outline = field(default_factory=Outline)
    started: str = field(default="", compare=False)
    """In UTC, once it has been read from a log."""


@dataclass(frozen=True)
class Trial:
    task: str
    strategy: str
    knobs: dict[str, int | str]
    latency_us: float | None = None
    cause: str | None = None
    """Why it failed: a validation rule, wrong-result, crash, hang and so on."""
    message: str | None = None
    binary_sha256: str | None = None
    registers: int | None = None
    kept: bool = False
    """It could win, so its result was checked and its binary is in the log."""
    wall_s: float = field(default=0, compare=False)
    """Seconds since the trial before it ended; their sum is the time spent."""


def candidate_hash(strategy: str, knobs_json: str) -> int:
    digest = hashlib.blake2b(f"{strategy}{knobs_json}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


@dataclass(frozen=True)
class Lesson:
    """Measured trials that do not count for a run, but that its cost model can learn from."""

    definition: Any
    gpu: dict[str, Any]
    trials: list[Trial]


@dataclass(frozen=True)
class CurvePoint:
    trial: int
    seconds: float
    latency_us: float
