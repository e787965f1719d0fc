"""A front end needs nothing but the builder."""

import numpy as np

from strategies.tasks.expression import Const, apply
from tests import models
from tests.kernels import run_graph
from tuner.frontend.builder import GraphBuilder
from tuner.frontend.precision import lowered


def test_a_graph_is_built_fused_and_run():
    random = np.random.default_rng(0)
    given, weights = (random.normal(size=s).astype(np.float32) for s in [(8, 64), (64, 24)])
    builder = GraphBuilder()
    product = builder.matmul(builder.input("x", given.shape), builder.constant(weights))
    relu = builder.compute(product.shape, lambda *at: apply("max", product.read(at), Const(0.0)))
    sums = builder.compute(
        [8], lambda row: builder.reduction("add", [24], lambda column: relu.read([row, column]))
    )
    builder.output("y", relu)
    builder.output("sums", sums)
    graph = lowered(builder.graph(), None)

    assert len(graph.steps) == 2
    wanted = np.maximum(given @ weights, 0)
    models.assert_close(run_graph(graph, {"x": given}), {"y": wanted, "sums": wanted.sum(1)})
