"""Random models of several layers, of the kinds that transformers and diffusion models have."""

import numpy as np

from tests.models import Builder

BATCH, TOKENS, WIDTH, VOCABULARY = 2, 12, 16, 300


class _Network(Builder):
    """Each layer takes and gives a tensor of BATCH x TOKENS x WIDTH."""

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, value):
        return self.constant(np.array(value, self.dtype))

    def integers(self, *values):
        return self.constant(np.array(values, np.int64))

    def floats(self, name):
        return self("Cast", name, to=1 if self.dtype == "float32" else 10)

    def linear(self, x):
        product = self("MatMul", x, self.weight([WIDTH, WIDTH], WIDTH))
        return self("Add", product, self.weight([WIDTH], 16))

    def mlp(self, x):
        y = self.linear(x)
        gate = self(self.pick("Sigmoid", "Erf", "Relu", "Softplus", "Tanh"), y)
        return self("Add", self.linear(self.pick(gate, self("Mul", y, self("Sigmoid", y)))), x)

    def root_mean_square_norm(self, x):
        squares = self.pick(self("Mul", x, x), self("Pow", x, self.number(2)))
        mean = self("ReduceMean", squares, axes=self.pick([-1], [1], [1, 2]))
        return self("Div", x, self("Sqrt", self("Add", mean, self.number(1e-3))))

    def layer_norm(self, x):
        return self("LayerNormalization", x, self.weight([WIDTH]), self.weight([WIDTH]))

    def group_norm(self, x):
        rows = self("Reshape", x, self.integers(BATCH, 2, -1))
        normalised = self("InstanceNormalization", rows, self.weight([2]), self.weight([2]))
        return self("Reshape", normalised, self.integers(BATCH, TOKENS, WIDTH))

    def convolution(self, x):
        groups = self.pick(1, WIDTH)
        kernel = [WIDTH, WIDTH // groups, 3]
        y = self.conv(self("Transpose", x, perm=[0, 2, 1]), kernel, pads=[1, 1], group=groups)
        return self("Transpose", y, perm=[0, 2, 1])

    def rotary(self, x):
        rates = self.constant((1000 ** -np.linspace(0, 1, WIDTH)).astype(self.dtype)[None])
        positions = self.floats(self("Unsqueeze", "positions", self.integers(2)))
        angles = self(self.pick("Mul", "MatMul"), positions, rates)
        return self("Add", self("Mul", x, self("Cos", angles)), self("Sin", angles))

    def _masked(self, scores):
        lowest = self.number(self.pick(np.finfo(self.dtype).min, -1e4))
        mask = self("Unsqueeze", "mask", self.integers(1))
        if self.pick(False, True):
            hidden = self("Sub", self.number(1), self.floats(mask))
            return self("Add", scores, self("Mul", hidden, lowest))
        causal = self.constant(np.tril(np.ones((TOKENS, TOKENS), bool)))
        kept = self("And", self("Cast", mask, to=9), causal)
        if self.pick(False, True):
            return self("Where", kept, scores, lowest)
        return self("Add", scores, self("Where", kept, self.number(0), lowest))

    def attention(self, x):
        normalised = self("Tanh", x)
        q, k, v = (self.linear(normalised) for _ in "qkv")
        scores = self("MatMul", q, self("Transpose", k, perm=[0, 2, 1]))
        weights = self("Softmax", self._masked(self("Mul", scores, self.number(0.5))), axis=-1)
        return self("Add", self("MatMul", weights, v), x)

    def masked_pooling(self, x):
        mask = self.floats(self("Unsqueeze", "mask", self.integers(2)))
        total = self("ReduceSum", self("Mul", x, mask), self.integers(1))
        count = self("Max", self("ReduceSum", mask, self.integers(1)), self.number(1))
        return self("Add", x, self("Div", total, count))

    def embedding(self, x):
        table, ids = self.weight([VOCABULARY, WIDTH]), "ids"
        if self.pick(False, True):
            table = self("Pad", table, self.integers(1, 0, 0, 0))
            ids = self("Add", ids, self.constant(np.int64(1)))
        return self("Add", x, self("Gather", table, ids))

    def shuffle(self, x):
        order = self.constant(self.random.permutation(2 * WIDTH)[:WIDTH])
        return self("Gather", self("Concat", x, self("Neg", x), axis=2), order, axis=2)


LAYERS = (
    *(_Network.mlp, _Network.attention, _Network.convolution, _Network.embedding),
    *(_Network.layer_norm, _Network.root_mean_square_norm, _Network.group_norm),
    *(_Network.rotary, _Network.masked_pooling, _Network.shuffle),
)


def random_model(seed, dtype="float32"):
    net = _Network(seed, dtype)
    x = net.linear(net.input("x", [BATCH, TOKENS, WIDTH]))
    for name in ("ids", "mask", "positions"):
        net.input(name, [BATCH, TOKENS], "int64")
    for _ in range(net.random.integers(3, 6)):
        x = net.pick(*LAYERS)(net, x)
    return net.model(y=x)


def unusual_inputs(seed, dtype="float32"):
    """By name, each unlike the seeded inputs that a model is checked on."""
    random, shape = np.random.default_rng([seed, 1]), (BATCH, TOKENS)
    usual = {
        "x": random.normal(size=(*shape, WIDTH)).astype(dtype),
        "ids": random.integers(0, VOCABULARY, shape),
        "mask": np.ones(shape, np.int64),
        "positions": np.broadcast_to(np.arange(TOKENS), shape).copy(),
    }
    left_padded = (np.arange(TOKENS) >= [[5], [TOKENS - 1]]).astype(np.int64)
    return {
        "large": usual | {"x": usual["x"] * 3 + 2, "positions": usual["positions"] + 4000},
        "zero": {name: np.zeros_like(array) for name, array in usual.items()},
        "masked": usual | {"mask": left_padded},
        "at the ends": usual | {"ids": random.choice([0, VOCABULARY - 1, -1, -VOCABULARY], shape)},
        "huge": usual | {"x": usual["x"] * 3000},
    }
