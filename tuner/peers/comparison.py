"""Finds a bundle's model, and has a peer time it in a process of its own."""

import importlib
import importlib.util
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import onnx

from gfxtune_runtime.bundle import Bundle
from gfxtune_runtime.comparison import model_mismatch
from gfxtune_runtime.devices import AttachedGpu
from logs.store import Location
from strategies.tasks.dtypes import Array
from tuner.benching.latency import PeerTime
from tuner.checking.tolerances import SELF_CHECK_TOLERANCES, SENSITIVE_SHARE
from tuner.errors import GfxtuneError, InputError, TrialError
from tuner.frontend.cutting import cut_at
from tuner.frontend.onnx_model import fingerprint, open_model
from tuner.job.report import reading_log
from tuner.workers import Pool

PEERS = ("torch", "migraphx")
_WHERE_TO_FIND = {
    "migraphx": ", or not on the path: ROCm keeps it in its lib folder, so add that"
    " (such as /opt/rocm/lib) to PYTHONPATH"
}
DEADLINE_S = 3600
"""MIOpen compiles and times its solvers the first time that it sees a layer."""


@dataclass(frozen=True)
class Job:
    model: str
    precision: str
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    """What the inputs should give."""
    tolerance: float
    """Of the bundle's self-check."""

    def opened(self) -> onnx.ModelProto:
        """The model, cut where the bundle's was."""
        model = open_model(self.model)
        is_whole = self.outputs.keys() == {value.name for value in model.graph.output}
        return model if is_whole else cut_at(model, list(self.outputs))

    def require_same_work(self, peer: str, results: Mapping[str, Array]) -> None:
        """A peer may round after every operator, so it gets twice our tolerance."""
        tolerance = 2 * min(self.tolerance, max(SELF_CHECK_TOLERANCES.values()))
        for name, wanted in self.outputs.items():
            if mismatch := model_mismatch(results[name], wanted, tolerance, SENSITIVE_SHARE):
                raise GfxtuneError(f"{peer} computes {name!r} differently: {mismatch}")


def job_for(peer: str, bundle: Bundle, model: str | None, log: Location) -> Job:
    if peer not in PEERS:
        raise InputError(f"cannot compare against {peer!r}: choose {' or '.join(PEERS)}")
    if importlib.util.find_spec(peer) is None:
        where = _WHERE_TO_FIND.get(peer, "")
        raise InputError(f"the Python package {peer} is not installed{where}")
    hint = "name the model that it was tuned from with --model"
    if model is None:
        try:
            with reading_log(log) as opened:
                model = opened.run().model
        except InputError as error:
            raise InputError(f"{error}; {hint}") from error
    manifest = bundle.manifest
    if fingerprint(open_model(model)) != manifest.model_sha256:
        raise InputError(f"{model} is not the model of {bundle.folder}; {hint}")
    return Job(model, manifest.precision, *bundle.self_check(), manifest.tolerance)


def _in_worker(peer: str, job: Job, device: AttachedGpu) -> PeerTime:
    module = importlib.import_module(f"tuner.peers.with_{peer}")
    return PeerTime(peer, importlib.import_module(peer).__version__, module.latency_us(job, device))


def time_peer(peer: str, job: Job, device: AttachedGpu) -> PeerTime:
    """Not here, since a peer may bring another build of the GPU's runtime."""
    with closing(Pool(1, [], single_threaded=False)) as worker:
        try:
            return worker.call(_in_worker, peer, job, device, deadline_s=DEADLINE_S)
        except TrialError as error:
            raise GfxtuneError(f"{peer} could not run the model: {error.message}") from error
