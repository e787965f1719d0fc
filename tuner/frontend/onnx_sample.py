"""Fits a sample to an ONNX model's inputs. It needs no TVM, so a daemon does it at once."""

from dataclasses import replace

import onnx

from tuner.choices import Choices
from tuner.errors import InputError
from tuner.frontend.onnx_model import bind_shapes, dtype_of, inputs_of, refuse_unsupported
from tuner.frontend.sample import Sample


def fitted(sample: Sample, model: onnx.ModelProto) -> Sample:
    """In the order and the types of the model's inputs."""
    refuse_unsupported(model)
    sample = sample.converted({value.name: dtype_of(value) for value in inputs_of(model)})
    try:
        bind_shapes(model, sample.shapes)
    except InputError as error:
        raise InputError(f"the sample does not fit the model: {error}") from error
    return sample


def with_sample_shapes(choices: Choices, sample: Sample, model: onnx.ModelProto) -> Choices:
    """With the sizes of a fitted sample wherever `--shape` leaves one open."""
    variants = [bind_shapes(model, given, sample.shapes)[0] for given in choices.variants]
    shapes = {name: [list(variant[name]) for variant in variants] for name in sample.arrays}
    return replace(choices, shapes=shapes)
