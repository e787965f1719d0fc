"""Tasks are named by what they are."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from hwparams.products import find_product
from tests import models
from tests.models import normal
from tuner.errors import InputError
from tuner.exporting.schedules import read_schedules
from tuner.job.rebuilding import refuse_unrelated

CONSTANTS = {
    "gain": normal(16),
    "table": normal(50, 16),
    "square": normal(16, 16),
    "angles": normal(4, 16),
    **{name: np.float32(value) for name, value in {"half": 0.5, "one": 1, "two": 2}.items()},
    **{name: np.float32(value) for name, value in {"three": 3, "tiny": 1e-5}.items()},
}
RMS_NORM = """p = Pow(x, two) m = ReduceMean<axes=[-1]>(p) e = Add(m, tiny) s = Sqrt(e)
    r = Reciprocal(s) n = Mul(x, r) y = Mul(n, gain)"""
LAYERS = {
    "rms_norm_4x16": RMS_NORM,
    "layer_norm_4x16": """u = ReduceMean<axes=[-1]>(x) c = Sub(x, u) p = Pow(c, two)
        m = ReduceMean<axes=[-1]>(p) e = Add(m, tiny) s = Sqrt(e) n = Div(c, s) g = Mul(n, gain)
        y = Add(g, gain)""",
    "embedding_4x16": "y = Gather(table, ids)",
    "gather_4x16": "y = Gather(x, ids)",
    "matmul_4_16to16_silu": "p = MatMul(x, square) s = Sigmoid(p) y = Mul(p, s)",
    "matmul_4_16to16_sigmoid_multiply": "p = MatMul(x, square) s = Sigmoid(p) y = Mul(x, s)",
    "matmul_4_16to16_add_gelu": """p = MatMul(x, square) b = Add(p, gain) d = Div(b, two)
        e = Erf(d) a = Add(e, one) m = Mul(b, a) y = Mul(m, half)""",
    "gelu_4x16": """h = Mul(x, half) p = Pow(x, three) q = Mul(p, tiny) a = Add(x, q)
        s = Mul(a, two) t = Tanh(s) o = Add(t, one) y = Mul(h, o)""",
    "rope_4x16": """c = Mul(x, angles) low, high = Split<axis=1>(x) n = Neg(high)
        r = Concat<axis=1>(n, low) s = Mul(r, angles) y = Add(c, s)""",
}


def tasks_of(body):
    inputs = {"x": normal(4, 16), "ids": np.arange(4)}
    return list(models.graph_of(models.parsed(body, inputs, CONSTANTS)).tasks)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_is_written_out_has_its_own_name(name):
    assert [task.name for task in tasks_of(LAYERS[name])] == [name]


def test_schedules_with_the_earlier_names_are_still_the_models(tmp_path):
    workload = SimpleNamespace(tasks=tasks_of(RMS_NORM), choices=SimpleNamespace(dtype=None))
    job = SimpleNamespace(workload=workload, gpu=find_product("mi210"))
    task = {"name": "sqrt_divide_multiply_4x16", "key": "changed", "strategy": "", "knobs": {}}
    written = {"arch": "gfx90a", "gpu": "mi210", "measured": False, "tasks": [task]}
    (tmp_path / "schedules.json").write_text(json.dumps(written))
    schedules = read_schedules(tmp_path / "schedules.json")
    refuse_unrelated(schedules, job)
    with pytest.raises(InputError, match="for another model"):
        refuse_unrelated(replace(schedules, task_names={"sqrt_divide_multiply_8x16"}), job)
