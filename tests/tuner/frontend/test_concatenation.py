"""The parts of a concatenation are written into the whole, so that it costs no kernel."""

import numpy as np
import pytest

import tuner
from strategies.tasks.task import LoopNest
from tests import models
from tests.kernels import run_model

PADS = [1] * 4


def stem(net, batch):
    return net("Relu", net.conv(net.input("x", [batch, 8, 6, 7]), [8, 8, 1, 1]))


def dense_block(batch=2):
    """Each layer reads all before it."""
    net = models.Builder()
    parts = [stem(net, batch)]
    for layer in range(3):
        whole = net("Concat", *parts, axis=1)
        parts.append(net.conv(whole, [4, 8 + 4 * layer, 3, 3], pads=PADS))
    return net.model(y=net.conv(net("Concat", *parts, axis=1), [5, 20, 1, 1]))


def growing_block(batch=2):
    """The same, written as a concatenation of concatenations."""
    net = models.Builder()
    whole = stem(net, batch)
    for layer in range(3):
        part = net.conv(whole, [4, 8 + 4 * layer, 3, 3], pads=PADS)
        whole = net("Concat", whole, part, axis=1)
    return net.model(y=net.conv(whole, [5, 20, 1, 1]))


def inception(batch=2):
    """With parts that start at odd channels."""
    net = models.Builder()
    x = stem(net, batch)
    parts = [net.conv(x, [3, 8, 3, 3], pads=PADS), net.conv(x, [6, 8, 5, 5], pads=[2] * 4)]
    return net.model(y=net.conv(net("Concat", *parts, axis=1), [5, 9, 3, 3]))


def split_and_rejoin(batch=2):
    """As in YOLO: both halves of a tensor, and what is computed from the second."""
    net = models.Builder()
    x = stem(net, batch)
    first, second = (
        net("Slice", x, *(net.constant([n]) for n in (start, start + 4, 1))) for start in (0, 4)
    )
    more = net("Add", net.conv(second, [4, 4, 3, 3], pads=PADS), second)
    return net.model(y=net.conv(net("Concat", first, second, more, axis=1), [5, 12, 1, 1]))


def returned(batch=2):
    net = models.Builder()
    x = stem(net, batch)
    parts = [net.conv(x, [3, 8, 3, 3], pads=PADS), net.conv(x, [6, 8, 5, 5], pads=[2] * 4)]
    return net.model(y=net("Concat", *parts, axis=1))


FREE = [dense_block, growing_block, inception, split_and_rejoin, returned]


def copies(graph):
    """But for the change of the input's layout."""
    (x,) = (port.buffer for port in graph.inputs.values())
    steps = (step for step in graph.steps if x not in step.reads.values())
    return [step.task.name for step in steps if isinstance(step.task.body, LoopNest)]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("make", FREE)
def test_it_costs_no_kernel(make, dtype):
    model = make()
    assert copies(models.graph_of(model, dtype)) == []
    inputs = models.random_inputs(model)
    results = run_model(model, inputs, dtype=dtype, random=np.random.default_rng(0))
    models.assert_close(
        results, models.onnx_runtime(model, inputs), 1e-4 if dtype == "float32" else 1e-2
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_nesting_order_and_axis_is_right(seed):
    """Also where a part is in two wholes, or twice in one, so that something has to be copied."""
    random, net = np.random.default_rng(seed), models.Builder(seed)
    axis = int(random.choice([1, 1, 1, 0, 2, 3]))
    shapes = {stem(net, 2): [2, 8, 6, 7]}
    for _ in range(7):
        chosen = random.choice(list(shapes), random.integers(1, 4)).tolist()
        shape = list(shapes[chosen[0]])
        if len(chosen) > 1:
            shape[axis] = sum(shapes[name][axis] for name in chosen)
            shapes[net("Concat", *chosen, axis=axis)] = shape
        else:
            shapes[net.conv(chosen[0], [shape[1], shape[1], 3, 3], pads=PADS)] = shape
    wanted = random.choice(list(shapes)[-4:], 2, replace=False).tolist()
    last = net.conv(wanted[0], [2, shapes[wanted[0]][1], 3, 3], pads=PADS)
    model = net.model(y=last, z=wanted[1])
    inputs = models.random_inputs(model)
    results = models.graph_of(model).evaluate(inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs))


def test_a_bundle_fills_one_buffer_by_several_launches(tmp_path):
    model = split_and_rejoin()
    path, log = models.saved(model, tmp_path), tmp_path / "log.db"
    tuner.tune(path, target="mi300x", log=log, trials=8, export=tmp_path / "bundle")
    loaded, inputs = tuner.load(tmp_path / "bundle", cpu=True), models.random_inputs(model)
    written = [launch.writes for launch in loaded.manifest.launches]
    assert len(set(written)) < len(written)
    models.assert_close(loaded(**inputs), models.onnx_runtime(model, inputs))
