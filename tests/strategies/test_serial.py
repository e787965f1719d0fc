import json
import pickle

import numpy as np
import pytest

from strategies.tasks.serial import from_json, to_json
from tests import models


@pytest.mark.parametrize(
    "model", [models.small_network(), models.attention(2, 5, 7, 8)], ids=range(2)
)
def test_a_task_survives_json(model):
    for task in models.graph_of(model).tasks:
        copy = from_json(json.loads(json.dumps(to_json(task), allow_nan=False)))
        assert (copy, copy.key, copy.name) == (task, task.key, task.name)


def test_json_can_name_nothing_but_a_tasks_parts():
    with pytest.raises(KeyError):
        from_json({"reduce": []})


def product_with(constant):
    net = models.Builder()
    y = net("Mul", net.input("x", [8]), net.constant(np.float32([constant])))
    return models.main_task(net.model(y=y))


@pytest.mark.parametrize("constant", [np.nan, np.inf, -0.0])
def test_a_copy_of_a_task_finds_the_original_whatever_its_constants(constant):
    task = product_with(constant)
    for copy in pickle.loads(pickle.dumps(task)), from_json(json.loads(json.dumps(to_json(task)))):
        assert {task: task.key}[copy] == copy.key


def test_the_two_zeros_make_different_tasks():
    assert product_with(0.0) != product_with(-0.0)
