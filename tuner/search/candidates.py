"""A task's candidates from all strategies: validated, ranked, and described by features."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import reduce
from typing import Any

import numpy as np

from hwparams.dtypes import DTYPES
from hwparams.gpu import Gpu
from hwparams.matrix import MATRIX_INSTRUCTIONS
from hwparams.occupancy import register_limit
from hwparams.validation import schedule_checks
from logs.instruction_numbers import NUMBERED_INSTRUCTIONS
from logs.records import Trial
from strategies.interface import Footprint, Knobs, keep, size_of
from strategies.registry import STRATEGIES
from strategies.tasks.dtypes import Array
from strategies.tasks.task import Task
from tuner.search.estimate import as_loaded_by, breakdown
from tuner.search.floors import floors_us

MAX_PER_FAMILY = 8000
MAX_SLOWDOWN = 20
"""What is estimated at this many times the best is never launched: a kernel that runs for too
long gets the GPU reset, and the desktop with it."""


@dataclass(frozen=True)
class Candidate:
    strategy: str
    knobs: dict[str, int | str]

    @staticmethod
    def of(strategy: str, chosen: Knobs) -> "Candidate":
        """From one row of a space, whose numbers are NumPy's."""
        knobs = {name: v if isinstance(v, str) else int(v) for name, v in chosen.items()}
        return Candidate(strategy, knobs)


@dataclass(frozen=True)
class _Family:
    """One strategy's candidates, best estimate first."""

    strategy: str
    knobs: Knobs
    estimates_us: Array


def _estimates_us(needs: Sequence[Footprint], gpu: Gpu) -> Array:
    # Likely spills are ranked down, not rejected: only the code object can tell.
    cramped = sum(need.registers > register_limit(gpu.arch, need.threads) for need in needs)
    return np.asarray(sum(breakdown(need, gpu).latency_us for need in needs) * (1 + cramped))


def _instruction_feature(name: str) -> int:
    """The models need a number. This one does not depend on the order of the table's rows."""
    newer = sorted(MATRIX_INSTRUCTIONS.keys() - NUMBERED_INSTRUCTIONS)
    return [*NUMBERED_INSTRUCTIONS, *newer].index(name)


def _features(task: Task, gpu: Gpu, family: _Family) -> dict[str, Any]:
    needs = STRATEGIES[family.strategy].footprints(task, gpu, family.knobs)
    terms = [breakdown(need, gpu) for need in needs]
    main = int(np.argmax([np.mean(term.latency_us) for term in terms]))
    features = {f"knob.{name}": values for name, values in family.knobs.items()}
    if "instruction" in family.knobs:
        features["knob.instruction"] = _instruction_feature(family.knobs["instruction"])
    for record in (needs[main], terms[main]):
        for field in fields(record):
            value = getattr(record, field.name)
            features[field.name] = value / family.estimates_us if "_us" in field.name else value
    sizes = task.contractions[0].sizes if task.contractions else (0, 0, 0, 0)
    return features | {
        f"strategy.{family.strategy}": 1,
        "estimate_us": family.estimates_us,
        "kernels": sum(need.workgroups > 0 for need in needs),
        "task.flops": task.flops,
        "task.element_bytes": DTYPES[task.outputs[0].dtype].bits / 8,
        "task.inputs": len(task.inputs),
        **dict(zip(("task.batch", "task.rows", "task.columns", "task.depth"), sizes, strict=True)),
    }


class Candidates:
    """Numbers a task's candidates from zero."""

    def __init__(self, task: Task, gpu: Gpu) -> None:
        self.task, self.gpu = task, as_loaded_by(task, gpu)
        self.rejected = Counter[str]()
        """Before compiling, by the first rule broken."""
        families = [
            self._ranked(name, knobs)
            for name, strategy in STRATEGIES.items()
            for knobs in strategy.spaces(task, gpu)
            if size_of(knobs)
        ]
        best_us = min((f.estimates_us.min(initial=np.inf) for f in families), default=0)
        self._families = [
            _Family(f.strategy, keep(f.knobs, near), f.estimates_us[near])
            for f in families
            if (near := f.estimates_us < MAX_SLOWDOWN * best_us).any()
        ]
        self._starts = np.cumsum([0, *(len(f.estimates_us) for f in self._families)])

    def _ranked(self, name: str, knobs: Knobs) -> _Family:
        needs = STRATEGIES[name].footprints(self.task, self.gpu, knobs)
        valid = np.ones(size_of(knobs), bool)
        for need in needs:
            launch = need.workgroups, need.threads, need.lds_bytes, need.vector_bytes
            for check in schedule_checks(self.gpu.arch, *launch):
                broken = valid & check.broken & (need.workgroups > 0)
                self.rejected += {check.rule: int(broken.sum())}
                valid &= ~broken
        estimates_us = np.broadcast_to(_estimates_us(needs, self.gpu), valid.shape)
        order = np.flatnonzero(valid)
        order = order[np.argsort(estimates_us[order], kind="stable")[:MAX_PER_FAMILY]]
        return _Family(name, keep(knobs, order), estimates_us[order])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, number: int) -> Candidate:
        which = int(np.searchsorted(self._starts, number, side="right")) - 1
        family = self._families[which]
        return Candidate.of(family.strategy, keep(family.knobs, number - self._starts[which]))

    def number_of(self, candidate: Candidate) -> int | None:
        for family, start in zip(self._families, self._starts, strict=False):
            if family.strategy == candidate.strategy and set(family.knobs) == set(candidate.knobs):
                same = [values == candidate.knobs[name] for name, values in family.knobs.items()]
                if (rows := np.flatnonzero(reduce(np.logical_and, same))).size:
                    return int(start + rows[0])
        return None

    def number_of_trial(self, trial: Trial) -> int | None:
        return self.number_of(Candidate(trial.strategy, trial.knobs))

    @property
    def estimates_us(self) -> Array:
        return np.concatenate([family.estimates_us for family in self._families])

    @property
    def floors_us(self) -> Array:
        """The least that each can be estimated at, whatever registers it turns out to use."""
        floors = []
        for family in self._families:
            needs = STRATEGIES[family.strategy].footprints(self.task, self.gpu, family.knobs)
            floors.append(np.broadcast_to(floors_us(needs, self.gpu), family.estimates_us.shape))
        return np.concatenate(floors)

    def of_strategy(self, name: str | None) -> Array | None:
        """A mask over all candidates, or None if that strategy has none."""
        is_of_it = [family.strategy == name for family in self._families]
        return np.repeat(is_of_it, np.diff(self._starts)) if any(is_of_it) else None

    @property
    def feature_names(self) -> list[str]:
        return list(self.features(self._starts[:-1]))

    def features(self, numbers: Array | None = None) -> dict[str, Array]:
        """By name, of those candidates or of all; zero where a strategy does not have one."""
        columns: dict[str, Array] = {}
        numbers = np.arange(len(self)) if numbers is None else numbers
        for family, start in zip(self._families, self._starts, strict=False):
            places = np.flatnonzero(
                (numbers >= start) & (numbers < start + len(family.estimates_us))
            )
            if not (rows := numbers[places] - start).size:
                continue
            chosen = _Family(family.strategy, keep(family.knobs, rows), family.estimates_us[rows])
            for name, values in _features(self.task, self.gpu, chosen).items():
                if name not in columns:
                    columns[name] = np.zeros(len(numbers), np.float32)
                columns[name][places] = values
        return columns
