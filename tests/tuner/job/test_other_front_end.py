"""A model with no file behind it, from a front end that is not ONNX."""

import hashlib

import numpy as np
import pytest

import tuner
from strategies.tasks.expression import Const, apply
from tests import models
from tests.models import normal
from tuner.frontend.builder import GraphBuilder
from tuner.frontend.interface import Checked, Model
from tuner.frontend.precision import lowered


class Perceptron(Model):
    name = "resnet50"  # which must not be taken for the built-in model

    def __init__(self, seed):
        self.first = normal(24, 32, seed=seed)
        self.second = normal(32, 5, seed=seed + 1)
        self.fingerprint = hashlib.sha256(self.first.tobytes() + self.second.tobytes()).hexdigest()

    def __call__(self, x):
        return {"y": np.maximum(x.astype(np.float64) @ self.first, 0) @ self.second}

    def checked(self, choices, known, sample, gpu, note):
        graphs = [self.graph(shapes["x"]) for shapes in choices.variants]
        return Checked(graphs, choices, known)

    def graph(self, shape):
        builder = GraphBuilder()
        product = builder.matmul(builder.input("x", shape), builder.constant(self.first))
        relu = builder.compute(product.shape, lambda *at: apply("max", product.read(at), Const(0)))
        builder.output("y", builder.matmul(relu, builder.constant(self.second)))
        return lowered(builder.graph())


def assert_runs_as(model, bundle):
    for batch in (3, 8):
        x = normal(batch, 24, seed=batch)
        wanted = model(x)["y"].astype(np.float32)
        models.assert_close(tuner.load(bundle, cpu=True)(x=x), {"y": wanted})


def test_it_is_tuned_resumed_exported_and_run(tmp_path):
    model, log = Perceptron(seed=0), tmp_path / "log.db"
    options = {"target": "mi210", "shapes": {"x": [(3, 24), (8, 24)]}, "trials": 4}
    report = tuner.tune(model, log=log, export=tmp_path / "first", **options)
    assert (report.model, len(report.tasks)) == ("<resnet50>", 4)
    assert_runs_as(model, tmp_path / "first")

    resumed = tuner.resume(trials=2, log=log, model=Perceptron(seed=0))
    assert (resumed.run, resumed.trials) == (1, 6)
    tuner.export(tmp_path / "second", log=log, model=model)
    assert_runs_as(model, tmp_path / "second")

    with pytest.raises(tuner.InputError, match="<resnet50> of run 1 has no file"):
        tuner.export(tmp_path / "third", log=log)
    with pytest.raises(tuner.InputError, match="is not the model that run 1 was tuned for"):
        tuner.export(tmp_path / "third", log=log, model=Perceptron(seed=7))
    assert not (tmp_path / "third").exists()
