from collections import Counter

import pytest

from tests import models

WIDTH, HEADS, LAYERS = 32, 2, 3


def linear(net, x, biased=False):
    y = net("MatMul", x, net.weight([WIDTH, WIDTH], WIDTH))
    return net("Add", y, net.weight([WIDTH])) if biased else y


def attended(net, x, states, biased_values):
    def heads(tensor, perm):
        split = net("Reshape", tensor, net.constant([1, -1, HEADS, WIDTH // HEADS]))
        return net("Transpose", split, perm=perm)

    queries = heads(linear(net, x), [0, 2, 1, 3])
    keys = heads(linear(net, states), [0, 2, 3, 1])
    values = heads(linear(net, states, biased_values), [0, 2, 1, 3])
    mixed = net("MatMul", net("Softmax", net("MatMul", queries, keys), axis=-1), values)
    merged = net("Transpose", mixed, perm=[0, 2, 1, 3])
    return net("Add", x, linear(net, net("Reshape", merged, net.constant([1, -1, WIDTH]))))


@pytest.mark.parametrize("biased_values", [False, True], ids=["like T5", "like Whisper"])
def test_the_equal_layers_of_a_decoder_are_one_task_each(biased_values):
    net = models.Builder()
    x = net.input("x", [1, 5, WIDTH])
    states = net.input("states", [1, 7, WIDTH])
    for _ in range(LAYERS):
        x = attended(net, x, x, biased_values)
        x = attended(net, x, states, biased_values)
    model = net.model(y=x)
    graph, inputs = models.graph_of(model), models.random_inputs(model)
    models.assert_close(graph.evaluate(inputs), models.onnx_runtime(model, inputs))
    bias = "_add" if biased_values else ""
    assert Counter(step.task.name for step in graph.steps) == {
        f"matmul_5_32to96{bias}": LAYERS,
        "attention_2x5x5x16": LAYERS,
        "matmul_5_32to32": LAYERS,
        f"matmul_7_32to64{bias}": LAYERS,
        "attention_2x5x7x16": LAYERS,
        "matmul_5_32to32_add": 2 * LAYERS,
    }
