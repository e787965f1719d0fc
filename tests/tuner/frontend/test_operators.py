"""Operators as imported. `benchmarks/onnx_cases.py` takes ONNX's cases on through the kernels."""

import re

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks import onnx_cases
from tests import models
from tests.conftest import ROOT
from tests.kernels import run_model
from tuner.errors import InputError
from tuner.frontend import expansions
from tuner.frontend.operators import SUPPORTED_OPERATORS
from tuner.frontend.verification import verified_graph

PUBLISHED = (ROOT / "docs" / "operators.md").read_text()


def assert_imports_right(model):
    inputs = models.random_inputs(model)
    models.assert_close(models.graph_of(model).evaluate(inputs), models.onnx_runtime(model, inputs))


def test_onnxs_own_cases_are_right_or_refused_by_name():
    passed = 0
    for case in onnx_cases.cases():
        try:
            graph = verified_graph(case.model)
        except InputError as error:
            why = str(error)
            assert case.operator in why or "too old" in why
            # A later ONNX may bring cases that the page has not seen.
            assert case.name in PUBLISHED or f"ONNX {onnx_cases.onnx.__version__}" not in PUBLISHED
        else:
            assert case.is_met_by(graph.evaluate(case.inputs)), case.name
            passed += 1
    assert passed > 800


def test_the_page_lists_every_operator():
    assert (
        set(re.findall(r"^\| ((?:com\.microsoft\.)?[A-Z]\w+) \|", PUBLISHED, re.M))
        == SUPPORTED_OPERATORS
    )


@settings(max_examples=120)
@given(st.data())
def test_resize_of_any_kind(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    net, mode = models.Builder(), pick("nearest", "linear", "cubic")
    x = net.input("x", [1, 2, pick(3, 4, 7, 10), pick(4, 5, 6)])
    scales = net.constant(np.array([1, 1, pick(0.5, 0.7, 1.5, 2, 3), pick(0.6, 1.3, 2)], "f"))
    sizes = net.constant(np.array([1, 2, pick(2, 5, 9, 14), pick(3, 8, 13)]))
    places = pick("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    y = net(
        "Resize",
        *pick([x, "", scales], [x, "", "", sizes]),
        mode=mode,
        coordinate_transformation_mode=places,
        nearest_mode=pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    )
    assert_imports_right(net.model(opset=pick(13, 19), y=y))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
def test_the_older_forms_of_resize(operator, opset, mode):
    net, scales = models.Builder(), [1.0, 1.0, 2.0, 2.5]
    x = net.input("x", [1, 2, 5, 4])
    if opset == 7:
        y = net(operator, x, scales=scales, mode=mode)
    else:
        y = net(operator, x, net.constant(np.float32(scales)), mode=mode)
    assert_imports_right(net.model(opset=opset, y=y))


def test_nearest_upsampling_costs_no_kernel():
    net = models.Builder()
    scales = net.constant(np.array([1, 1, 2, 2], "f"))
    small = net.conv(net.input("x", [1, 3, 8, 8]), [8, 3, 1, 1])
    large = net(
        "Resize",
        small,
        "",
        scales,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    model = net.model(y=net.conv(large, [8, 8, 3, 3]))
    assert [step.task.name[:7] for step in models.graph_of(model).steps] == ["conv1x1", "conv3x3"]
    inputs = models.random_inputs(model)
    models.assert_close(run_model(model, inputs), models.onnx_runtime(model, inputs))


@settings(max_examples=80)
@given(st.data())
def test_pooling_of_any_geometry(data):
    def some(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    net, rank = models.Builder(), data.draw(st.integers(1, 2))
    x, kernel, strides = net.input("x", [2, 3, *some(6, 11)]), some(2, 4), some(1, 3)
    geometry = {"kernel_shape": kernel, "strides": strides}
    if padding := data.draw(st.sampled_from(["", "", "SAME_UPPER", "SAME_LOWER", "VALID"])):
        assume(min(np.subtract(kernel, strides)) >= 0)
        geometry["auto_pad"] = padding
    else:
        geometry |= {"pads": some(0, 1) + some(0, 1), "ceil_mode": data.draw(st.integers(0, 1))}
    average = net("AveragePool", x, count_include_pad=data.draw(st.integers(0, 1)), **geometry)
    largest = net("MaxPool", x, **geometry)
    net.nodes[-1].output.append("places")
    places = net("Cast", "places", to=1)
    assert_imports_right(net.model(opset=22, average=average, largest=largest, at=places))


def test_an_empty_input_is_taken():
    net = models.Builder()
    past, new = net.input("past", [2, 0, 4]), net.input("new", [2, 3, 4])
    assert_imports_right(net.model(y=net("Relu", net("Concat", past, new, axis=1))))


def test_an_operator_that_would_be_imported_wrongly_is_named(monkeypatch):
    net = models.Builder()
    x = net("Relu", net.input("x", [4, 8]))
    model = net.model(y=net("Tanh", net("Sigmoid", net("Sum", x, net("Abs", x), x))))
    monkeypatch.setattr(expansions, "_additions", lambda site: site.finish(site.input(0)))
    with pytest.raises(InputError, match="the operator Sum at 'v2' would be computed wrongly"):
        verified_graph(model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n, x: n("Resize", x, "", n.input("s", [2])), "Resize with scales that the model"),
        (lambda n, x: n("Reshape", x, n.input("s", [2], "int64")), "operator Reshape"),
        (lambda n, x: n("Mod", x, x, fmod=1), "Mod with floats"),
        (lambda n, x: n("MaxPool", x, ceil_mode=1), "operator MaxPool|the MaxPool"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(build, message):
    net = models.Builder()
    with pytest.raises(InputError, match=message):
        models.graph_of(net.model(y=net("Relu", build(net, net.input("x", [4, 8])))))
