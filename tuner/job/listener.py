"""How a job tells of its progress. It imports nothing, so that a job's clock starts early."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.job.report import Report


class Listener:
    """Hears how a job is going. This one keeps quiet."""

    def note(self, text: str) -> None:
        """Something that the user should know, such as an assumed batch size."""

    def started(self, run: int) -> None:
        """The number of the run that the trials go under."""

    def progress(self, report: "Report") -> None:
        """Called about twice a second."""
