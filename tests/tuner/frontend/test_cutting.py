"""A refusal names every node and a cut, and `--output` makes that cut."""

import json
import shlex

import numpy as np
import pytest

import tuner
from tests import models
from tests.models import normal
from tests.written_out import assert_same, model_of
from tuner.errors import InputError
from tuner.frontend.cutting import cut_at

INPUTS = {"x": normal(1, 6, 4), "most": np.int64([3])}
WEIGHTS = {"w": normal(4, 4)}


def detector():
    body = """boxes = MatMul(x, w)  t = Transpose<perm=[0, 2, 1]>(boxes)  "the scores" = Sigmoid(t)
              [nms] kept = NonMaxSuppression(boxes, "the scores", most)
              [noise] r = RandomUniform<shape=[1]>()
              f = Cast<to=1>(kept)  [late] u = Unique(f)  y = Add(u, r)"""
    return model_of(body, INPUTS, WEIGHTS)


def refusal_of(model):
    with pytest.raises(InputError) as caught:
        models.graph_of(model)
    return str(caught.value)


def test_a_refusal_names_every_node_and_a_cut_that_works(gfxtune, tmp_path):
    message = refusal_of(detector())
    assert "NonMaxSuppression 'nms'; RandomUniform 'noise'; Unique 'late'" in message
    options = shlex.split(message.partition("cut it with")[2])
    assert options == ["--output", "boxes", "--output", "the scores"]

    path, log, bundle = models.saved(detector(), tmp_path), tmp_path / "log.db", tmp_path / "bundle"
    np.savez(sample := tmp_path / "sample.npz", **INPUTS)
    given = "--target", "mi210", "--trials", "1", "--log", log, "--inputs", sample
    assert gfxtune("tune", path, *given, *options).returncode == 0
    tuner.export(bundle, log=log)
    boxes = INPUTS["x"] @ WEIGHTS["w"]
    wanted = {"boxes": boxes, "the scores": 1 / (1 + np.exp(-boxes.transpose(0, 2, 1)))}
    assert_same(tuner.load(bundle, cpu=True)(x=INPUTS["x"]), wanted)
    assert json.loads((bundle / "schedules.json").read_text())["outputs"] == list(wanted)
    tuner.tune(path, schedules=bundle / "schedules.json", log=tmp_path / "rebuilt.db")


def test_forms_that_are_refused_are_named_together_too():
    body = "a = Relu(x)  b = Mod<fmod=1>(a, a)  i = Cast<to=7>(x)  c = Pow(i, i)  y = Pow(b, c)"
    message = refusal_of(model_of(body, INPUTS))
    assert "Mod at 'b'; Pow at 'c'" in message
    assert message.endswith("--output a --output i")


def test_an_if_on_an_input_is_refused():
    body = """a = Relu(x)  c = Cast<to=9>(most)
              y = If(c) <then_branch = p () => (u) { u = Abs(a) },
                         else_branch = q () => (v) { v = Neg(a) }>"""
    message = refusal_of(model_of(body, INPUTS))
    assert "If with a condition that the model does not fix" in message
    assert message.endswith("--output c --output a")


@pytest.mark.parametrize(
    ("name", "hint"),
    [("boxs", "did you mean 'boxes'"), ("nms", "did you mean 'kept'"), ("x", "no node")],
)
def test_a_name_that_no_node_gives_is_an_error(name, hint):
    with pytest.raises(InputError, match=hint):
        cut_at(detector(), [name])


def test_outputs_must_be_names():
    with pytest.raises(InputError, match="list of tensors' names"):
        tuner.tune("resnet50", target="mi210", outputs=[3])
