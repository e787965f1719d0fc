"""What a user asks of one call of `tune`, with the files that it names read."""

import math
from dataclasses import dataclass
from pathlib import Path

from hwparams.gpu import Gpu
from hwparams.products import UnknownGpuError, find_product
from hwparams.report import default_index
from hwparams.rocminfo import read_rocminfo
from logs.records import Budget
from tuner.choices import Choices
from tuner.errors import InputError
from tuner.exporting.schedules import Schedules, read_schedules
from tuner.frontend.interface import Findings
from tuner.frontend.sample import Sample
from tuner.options import TuningOptions, normalised


@dataclass(frozen=True)
class Request:
    choices: Choices
    budget: Budget
    sample: Sample | None = None
    schedules: Schedules | None = None

    @staticmethod
    def of(options: TuningOptions) -> "Request":
        given = normalised(options)
        return Request(
            Choices.among(given),
            budget_of(given.get("trials"), given.get("time_s")),
            Sample.of(given["inputs"]) if "inputs" in given else None,
            read_schedules(Path(given["schedules"])) if "schedules" in given else None,
        )

    @property
    def to_rebuild(self) -> Schedules | None:
        """With no budget, schedules are rebuilt. With one, the search only starts from them."""
        return self.schedules if self.budget == Budget() else None

    @property
    def completed_choices(self) -> Choices:
        return self.to_rebuild.completing(self.choices) if self.to_rebuild else self.choices

    @property
    def known(self) -> Findings:
        """What is known of the model before it is checked."""
        return Findings(self.to_rebuild.kept_in_fp32) if self.to_rebuild else Findings()


def budget_of(trials: int | None, time_s: float | None) -> Budget:
    if trials is not None and not 0 < trials < 2**31:
        raise InputError(f"the number of trials must be between 1 and 2^31, not {trials}")
    if time_s is not None and not 0 < time_s < math.inf:
        raise InputError(f"the time must be above zero, not {time_s} s")
    return Budget(trials, time_s)


def extended(budget: Budget, spent: tuple[int, float], more: Budget) -> Budget:
    if more == Budget():
        return budget
    spent_trials, spent_s = spent
    return Budget(
        None if more.trials is None else max(budget.trials or 0, spent_trials) + more.trials,
        None if more.seconds is None else spent_s + more.seconds,
    )


def resolve_target(target: str) -> Gpu:
    """A product, a gfx name, or the default GPU of a saved rocminfo output."""
    try:
        gpus = read_rocminfo(Path(target)) if Path(target).is_file() else [find_product(target)]
    except UnknownGpuError as error:
        raise InputError(str(error)) from error
    gpu = gpus[default_index(gpus)]
    if gpu.arch.vendor != "amd":
        raise InputError(f"{gpu.name} is only a test bench: measure on it with --device cuda:0")
    return gpu
