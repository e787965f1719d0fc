"""Finds the front end for what a user or a log names as the model."""

from logs.records import Run
from tuner.errors import InputError
from tuner.frontend.interface import Model
from tuner.options import StrPath


def opened(model: StrPath | Model) -> Model:
    if isinstance(model, Model):
        return model
    from tuner.frontend.onnx_front_end import OnnxModel  # Other front ends need no ONNX.

    return OnnxModel(str(model))


def reopened(run: Run, given: StrPath | Model | None) -> Model:
    """A run's model, if it is still the same: the one `given`, or else the file that it names."""
    if given is not None:
        model = opened(given)
        if model.fingerprint != run.model_sha256:
            raise InputError(f"{model.name} is not the model that run {run.id} was tuned for")
        return model
    if run.model.startswith("<"):
        raise InputError(
            f"the model {run.model} of run {run.id} has no file:"
            " give it to `tuner.resume` or `tuner.export` as `model`"
        )
    try:
        model = opened(run.model)
    except InputError as error:
        hint = "if it has moved, run `gfxtune tune` on it again, which reuses the log"
        raise InputError(f"{error}; {hint}") from error
    if model.fingerprint != run.model_sha256:
        raise InputError(
            f"the model {run.model} has changed since it was tuned; run `gfxtune tune` on it"
            " again, which reuses the log for all layers whose shapes are the same"
        )
    return model
