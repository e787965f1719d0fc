"""schedules.json: the winners' choices, small enough to keep in git and to rebuild them from."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hwparams.products import PRODUCTS
from logs.instruction_numbers import with_instruction_named
from logs.records import Run, Trial
from tuner.choices import Choices
from tuner.errors import InputError
from tuner.frontend.kept import Kept

FORMAT = 1
_CHOICES = "shapes", "dtype", "max_threads"
"""Those that the file always keeps, besides the GPU."""
_IF_ANY = "outputs", "kept_in_fp32"
_DAMAGE = OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


def schedules_json(run: Run, winners: dict[str, Trial]) -> str:
    tasks = [
        {"name": entry.name, "key": entry.key, "weight": entry.weight}
        | {
            name: getattr(winners[entry.key], name)
            for name in ("strategy", "knobs", "latency_us", "binary_sha256")
        }
        for entry in run.tasks
    ]
    setup = {"arch": run.setup.arch, "gpu": run.setup.gpu["name"], "measured": run.setup.measured}
    options = {name: run.options[name] for name in _CHOICES}
    options |= {name: run.options[name] for name in _IF_ANY if run.options.get(name)}
    head = json.dumps({"format": FORMAT, **setup, "compiler": run.setup.compiler, **options})
    # A line a task, which makes a readable diff.
    return head[:-1] + ', "tasks": [\n' + ",\n".join(map(json.dumps, tasks)) + "\n]}\n"


@dataclass(frozen=True)
class Schedules:
    winners: dict[str, Trial]
    """By the key of their task."""
    task_names: set[str]
    arch: str
    compiler: str
    choices: Choices
    """Those that they were tuned with."""
    kept_in_fp32: Kept

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(list(self.winners.values())).encode()).hexdigest()[:12]

    def completing(self, given: Choices) -> Choices:
        """What the user left open is as it was then."""
        then = self.choices
        if given.target is None and given.device is None:
            given = replace(given, target=then.target, device=then.device)
        left_open = [name for name in (*_CHOICES, "outputs") if not getattr(given, name)]
        return replace(given, **{name: getattr(then, name) for name in left_open})


def _knobs(written: dict[str, Any]) -> dict[str, int | str]:
    return {
        name: str(value) if name == "instruction" else int(value)
        for name, value in with_instruction_named(written).items()
    }


def read_schedules(path: Path) -> Schedules:
    try:
        data = json.loads(path.read_bytes())
        winners = [
            Trial(str(t["key"]), str(t["strategy"]), _knobs(t["knobs"])) for t in data["tasks"]
        ]
        shapes = data.get("shapes", {}).items()
        choices = Choices(
            # Only a product's name, since a target may also be a file.
            target=data["gpu"] if not data["measured"] and data["gpu"] in PRODUCTS else None,
            device="cuda" if data["arch"].startswith("sm_") else None,
            shapes={name: [list(map(int, shape)) for shape in given] for name, given in shapes},
            outputs=list(map(str, data.get("outputs", []))),
            dtype=data.get("dtype"),
            max_threads=int(data.get("max_threads") or 0) or None,
        )
        return Schedules(
            winners={trial.task: trial for trial in winners},
            task_names={str(task.get("name")) for task in data["tasks"]},
            arch=data["arch"],
            compiler=str(data.get("compiler")),
            choices=choices,
            kept_in_fp32=Kept.from_json(data.get("kept_in_fp32", {})),
        )
    except _DAMAGE as error:
        raise InputError(f"cannot read {path} as a bundle's schedules.json: {error!r}") from error
