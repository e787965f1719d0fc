"""A model with all that a bundle can have, under names that would be code if they were pasted."""

import numpy as np
from onnx import TensorProto, helper

from tests import models

IDS = 'ids"}; int planted = 1; /* ??/ \\ %s%n \n#error é1'
LAYER = '*/ "words" %n'
TOKENS, POSITIONS, WIDTH = 140_000, 20, 8
"""The table of words is longer than a part of the weights' file."""
LENGTHS = 3, 2


def awkward(length):
    net = models.Builder()
    ids, start = net.input(IDS, [length], "int64"), net.input("start", [], "int64")
    nothing = net.input("nothing", [0, 4])
    words = net("Gather", net.weight([TOKENS, WIDTH]), ids, name=LAYER)
    position = net("Add", start, net.constant(np.array([2])))
    places = net("Gather", net.weight([POSITIONS, WIDTH]), position, name="places")
    y = net("MatMul", net("Add", words, places), net.weight([WIDTH, 4]))
    half = net("Cast", words, to=TensorProto.FLOAT16)
    model = net.model(y=y, still_nothing=net("Relu", nothing), half=half)
    model.graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT16
    model.graph.output.append(helper.make_tensor_value_info("start", TensorProto.INT64, []))
    return model


def given(ids=(-TOKENS, 0, TOKENS - 1), start=POSITIONS - 3):
    return {IDS: np.array(ids), "start": np.array(start), "nothing": np.empty((0, 4), np.float32)}


def assert_right(results, inputs):
    references = models.onnx_runtime(awkward("n"), inputs)
    assert results.pop("still_nothing").shape == references.pop("still_nothing").shape
    models.assert_close(results, references, 1e-3)
