"""schedules.json: the winners' choices, small enough to keep in git and to rebuild them from."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hwparams.products import PRODUCTS
from logs.instruction_numbers import with_instruction_named
from logs.records import Run, Trial
from tuner.errors import InputError
from tuner.frontend.kept import Kept
from tuner.job.options import Options

FORMAT = 1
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
    options = {name: run.options[name] for name in ("shapes", "dtype", "max_threads")}
    if kept := run.options.get("kept_in_fp32"):
        options["kept_in_fp32"] = kept
    head = json.dumps({"format": FORMAT, **setup, "compiler": run.setup.compiler, **options})
    # A line a task, which makes a readable diff.
    return head[:-1] + ', "tasks": [\n' + ",\n".join(map(json.dumps, tasks)) + "\n]}\n"


@dataclass(frozen=True)
class Schedules:
    winners: list[Trial]
    arch: str
    options: Options
    """Those that they were tuned with."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.winners).encode()).hexdigest()[:12]

    def completing(self, given: Options) -> Options:
        """What the user left open is as it was then."""
        then, has_gpu = self.options, given.target is not None or given.device is not None
        return replace(
            given,
            target=given.target if has_gpu else then.target,
            device=given.device if has_gpu else then.device,
            shapes=given.shapes or then.shapes,
            dtype=given.dtype or then.dtype,
            max_threads=given.max_threads or then.max_threads,
            kept_in_fp32=then.kept_in_fp32,
        )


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
        options = Options(
            # Only a product's name, since a target may also be a file.
            target=data["gpu"] if not data["measured"] and data["gpu"] in PRODUCTS else None,
            device="cuda" if data["arch"].startswith("sm_") else None,
            shapes={name: [list(map(int, shape)) for shape in given] for name, given in shapes},
            dtype=data.get("dtype"),
            max_threads=int(data.get("max_threads") or 0) or None,
            kept_in_fp32=Kept.from_json(data.get("kept_in_fp32", {})).to_json(),
        )
        return Schedules(winners, data["arch"], options)
    except _DAMAGE as error:
        raise InputError(f"cannot read {path} as a bundle's schedules.json: {error!r}") from error
