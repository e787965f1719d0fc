"""What a front end gives a job. ONNX is one front end: see `onnx_front_end`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from hwparams.gpu import Gpu
from tuner.choices import Choices
from tuner.frontend.graph import Graph
from tuner.frontend.kept import Kept
from tuner.frontend.sample import Sample

Note = Callable[[str], None]
"""Tells the user something."""


@dataclass(frozen=True)
class Findings:
    """What checking a model showed. A run stores it, so resuming and exporting need no sample."""

    kept_in_fp32: Kept = field(default_factory=Kept)
    sample_sha256: str | None = None
    """Of the real inputs that the model was checked on."""


@dataclass(frozen=True)
class Checked:
    graphs: list[Graph]
    """One for each set of input shapes, in the precision that ships."""
    choices: Choices
    """The user's, with whatever else it takes to get these graphs again: a sample's shapes."""
    findings: Findings


class Model(ABC):
    """A user's model, opened by a front end. `tuner.tune`, `resume` and `export` all take one."""

    name: str
    fingerprint: str
    """A SHA-256 of all that it computes, weights included. A run goes on only with the same."""

    @property
    def name_in_log(self) -> str:
        """Angle brackets say that no file has this name, as in Python's `<stdin>`."""
        return f"<{self.name}>"

    @abstractmethod
    def checked(
        self, choices: Choices, known: Findings, sample: Sample | None, gpu: Gpu, note: Note
    ) -> Checked:
        """Graphs that were compared with the model, on `sample` too. The findings add to those
        `known`. Raises InputError for a model, a choice or a sample that it cannot take."""

    def unchecked(self, choices: Choices, findings: Findings) -> list[Graph] | None:
        """The graphs of an earlier `checked`, if there is a quicker way to them."""
        return None
