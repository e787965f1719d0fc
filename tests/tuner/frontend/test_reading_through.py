"""Reading by index through other operators: right values, and no load outside its buffer."""

import os

import numpy as np
import onnx
import pytest

import tuner
from strategies.tasks.expression import Load, apply, find_in, within
from strategies.tasks.index import Axis, volume
from strategies.tasks.reference import evaluate
from strategies.tasks.task import Attention, Buffer, LoopNest
from tests import models
from tests.kernels import run_model

# Set it to some thousands after a change to fusion or to guards.
CHAINS = int(os.environ.get("GFXTUNE_TEST_CHAINS", "60"))
MAX_ELEMENTS = 3000


class Chain:
    """A model that grows by one random operator at a time, on a tensor of rank 3."""

    def __init__(self, seed):
        self.net, self.random, self.inputs = models.Builder(seed), np.random.default_rng(seed), {}
        self.shape = [self.between(1, 6) for _ in range(3)]
        self.x = self.floats(self.shape)

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def given(self, array):
        """As a constant or as an input."""
        if self.pick(True, False):
            return self.net.constant(array)
        self.inputs[name := f"input{len(self.inputs)}"] = array
        return self.net.input(name, array.shape, array.dtype)

    def floats(self, shape):
        return self.given(self.random.normal(size=shape).astype("f"))

    def indices(self, shape, extent):
        """Negative ones too. Some are padded themselves."""
        if shape[0] > 1 and self.pick(True, False, False):
            pads = self.net.constant([1] + [0] * (2 * len(shape) - 1))
            return self.net("Pad", self.indices([shape[0] - 1, *shape[1:]], extent), pads)
        return self.given(self.random.integers(-extent, extent, shape))

    def then(self, operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.net.constant(x) for x in inputs]
        self.x = self.net(operator, self.x, *names, **attributes)

    def pad(self, axis):
        mode = self.pick("constant", "constant", "edge", "reflect", "wrap")
        most = self.shape[axis] - 1 if mode in ("reflect", "wrap") else 3
        least = -1 if mode == "constant" and self.shape[axis] > 2 else 0
        pads = [self.between(least, most), self.between(least, most)]
        self.then("Pad", pads, np.float32(self.pick(0, 0, 1.5)), [axis], mode=mode)
        self.shape[axis] += sum(pads)

    def concat(self, axis):
        parts = [self.x]
        for _ in range(self.between(1, 2)):
            shape = [*self.shape[:axis], self.between(1, 3), *self.shape[axis + 1 :]]
            parts.insert(self.between(0, len(parts)), self.floats(shape))
            self.shape[axis] += shape[axis]
        self.x = self.net("Concat", *parts, axis=axis)

    def slice(self, axis):
        start, step = self.between(0, self.shape[axis] - 1), self.pick(1, 1, 2, -1, -2)
        end = 99 if step > 0 else -99
        self.then("Slice", [start], [end], [axis], [step])
        self.shape[axis] = len(range(self.shape[axis])[start:end:step])

    def trilu(self, axis):
        self.then("Trilu", np.int64(self.between(-2, 2)), upper=axis % 2)

    def tile(self, axis):
        self.then("Tile", [2 if other == axis else 1 for other in range(3)])
        self.shape[axis] *= 2

    def transpose(self, axis):
        order = self.random.permutation(3).tolist()
        self.then("Transpose", perm=order)
        self.shape = [self.shape[axis] for axis in order]

    def reshape(self, axis):
        self.shape = self.random.permutation(self.shape).tolist()
        self.then("Reshape", self.shape)

    def gather(self, axis):
        count = self.between(1, 8)
        self.then("Gather", self.indices([count], self.shape[axis]), axis=axis)
        self.shape[axis] = count

    def gather_elements(self, axis):
        extent, self.shape[axis] = self.shape[axis], self.between(1, 8)
        self.then("GatherElements", self.indices(self.shape, extent), axis=axis)

    def gather_slices(self, axis):
        count = self.between(1, 4)
        self.then("GatherND", self.indices([count, 1], self.shape[0]))
        self.shape[0] = count

    def resize(self, axis):
        self.shape[2] = self.between(1, 9)
        mode = self.pick("nearest", "linear")
        self.then(
            "Resize",
            "",
            "",
            self.shape,
            mode=mode,
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        )

    def as_indices(self, axis):
        """Values become coordinates, by steps that rounding cannot tip."""
        self.then("Greater", np.float32(0.123))
        self.then("Cast", to=onnx.TensorProto.INT64)
        table = self.net("Pad", self.floats([2]), self.net.constant([1, 0]))
        self.x = self.net("Gather", table, self.x)

    def where(self, axis):
        condition = self.net("Greater", self.x, self.net.constant(np.float32(0.123)))
        self.x = self.net("Where", condition, self.floats(self.shape), self.floats(self.shape[2:]))

    def add(self, axis):
        self.then("Add", self.floats(self.shape[axis:]))

    def reduce(self, axis):
        self.then(self.pick("ReduceSum", "ReduceMax", "ReduceMean"), [axis])
        self.shape[axis] = 1

    def softmax(self, axis):
        self.then("Softmax", axis=axis)

    def pool(self, axis):
        self.then(self.pick("MaxPool", "AveragePool"), kernel_shape=[3], pads=[1, 1])

    def matmul(self, axis):
        size = self.pick(2, 5, 12)
        if axis:
            self.then("MatMul", self.floats([self.shape[2], size]))
            self.shape[2] = size
        else:
            self.x = self.net("MatMul", self.floats([size, self.shape[1]]), self.x)
            self.shape[1] = size

    def conv(self, axis):
        channels = self.pick(2, 5, 12)
        self.then("Conv", self.floats([channels, self.shape[1], 3]), pads=[axis, 2 - axis])
        self.shape[1] = channels

    MOVES = (pad, pad, pad, concat, concat, slice, trilu, tile, transpose, reshape)
    LOOKUPS = (gather, gather, gather_elements, gather_slices, resize, as_indices)
    ARITHMETIC = (where, add, reduce, reduce, softmax, pool, matmul, matmul, conv)

    def grown(self):
        for _ in range(self.between(2, 6)):
            if np.prod(self.shape) < MAX_ELEMENTS:
                grow = self.pick(*self.pick(self.MOVES, self.LOOKUPS, self.ARITHMETIC))
                grow(self, self.between(0, 2))
        return self.net.model(opset=19, y=self.x)


def assert_loads_stay_inside(step, arrays):
    """NumPy would take a negative position from the end, so the reference alone cannot tell."""
    if isinstance(step.task.body, Attention):
        return
    nest = step.task.body.as_loop_nest()
    summed = [axis for reduction in nest.reductions for axis in reduction.axes]
    for load in find_in(nest.values, Load):
        axes = tuple(
            axis for axis in dict.fromkeys([*nest.axes, *summed]) if axis in load.find(Axis)
        )
        inside = within(load.index, step.task.buffers[load.buffer].size)
        is_safe = apply("select", load.guard, inside, apply("not", load.guard))
        marks = LoopNest.filling(Buffer("out", "bool", volume(axes)), axes, is_safe)
        assert evaluate(marks, arrays).sum() == volume(axes), load


def evaluated_with_checks(graph, inputs):
    memory = {port.buffer: inputs[name].ravel() for name, port in graph.inputs.items()}
    for step in graph.steps:
        arrays = step.weights()
        arrays |= {name: memory[buffer] for name, buffer in step.buffers.items() if name != "out"}
        assert_loads_stay_inside(step, arrays)
        memory[step.buffers["out"]] = evaluate(step.task.body, arrays)
    return graph.evaluate(inputs)


@pytest.mark.parametrize("seed", range(CHAINS))
def test_a_random_chain(seed):
    chain = Chain(seed)
    model = chain.grown()
    wanted = models.onnx_runtime(model, chain.inputs)
    models.assert_close(evaluated_with_checks(models.graph_of(model), chain.inputs), wanted)
    if seed % 4 == 0:
        # The emulator checks every address.
        target = chain.pick("gfx906", "gfx942", "gfx1100")
        models.assert_close(run_model(model, chain.inputs, target, random=chain.random), wanted)


def test_gathers_through_pad_and_concat_are_tuned_exported_and_run(tmp_path):
    net = models.Builder()
    padded = net("Pad", net.weight([600, 8]), net.constant([0, 0, 1, 0]))
    joined = net("Concat", net.input("a", [1, 2, 4]), net.input("b", [1, 2, 4]), axis=1)
    model = net.model(
        rows=net("Gather", padded, net.input("i", [2], "int64")),
        shuffled=net("Gather", joined, net.constant([0, 2, 1, 3]), axis=1),
    )
    inputs = models.random_inputs(model) | {"i": np.array([0, 600])}
    tuner.tune(models.saved(model, tmp_path), target="mi210", trials=2, log=tmp_path / "log.db")
    tuner.export(tmp_path / "bundle", log=tmp_path / "log.db")
    results = tuner.load(tmp_path / "bundle", cpu=True)(**inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs))


def test_a_condition_on_a_product_guards_no_load():
    net = models.Builder()
    y = net(
        "PRelu",
        net.conv(net.input("x", [1, 4, 6, 6]), [12, 4, 3, 3], bias=False),
        net.weight([12, 1, 1]),
    )
    model = net.model(y=y)
    inputs = models.random_inputs(model)
    assert len(models.graph_of(model).steps) == 1
    models.assert_close(run_model(model, inputs), models.onnx_runtime(model, inputs))
