"""The options that the queue holds of a job. Its files are in its folder, under fixed names."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from logs.jobs import QueuedJob
from logs.store import Log
from tuner.choices import Choices
from tuner.daemon.home import ROCMINFO, SCHEDULES
from tuner.job.stored import require_intact_options


@dataclass(frozen=True)
class JobOptions:
    choices: Choices
    """If a saved rocminfo output came with the job, the target is that file's name."""
    has_schedules: bool = False
    sample_sha256: str | None = None

    def choices_in(self, folder: Path) -> Choices:
        """As the command line would have them, with the path of a target that is a file."""
        if self.choices.target == ROCMINFO:
            return replace(self.choices, target=str(folder / ROCMINFO))
        return self.choices

    def to_json(self) -> dict[str, Any]:
        schedules = SCHEDULES if self.has_schedules else None
        return asdict(self.choices) | {"schedules": schedules, "sample_sha256": self.sample_sha256}

    @staticmethod
    def of(job: QueuedJob, log: Log) -> "JobOptions":
        data = job.options
        require_intact_options(log, data, f"job {job.id}")
        has_schedules = data["schedules"] is not None
        return JobOptions(Choices.among(data), has_schedules, data.get("sample_sha256"))
