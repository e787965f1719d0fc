import math
from dataclasses import replace

import numpy as np
import pytest

from hwparams.products import PRODUCTS
from strategies.registry import STRATEGIES
from tests import models
from tuner.job.worker_side import compile_and_estimate
from tuner.search.bounded import PATIENCE, BoundedSearch, BoundedSpace
from tuner.search.candidates import Candidates
from tuner.search.estimate import breakdown
from tuner.search.floors import floors_us

PROVEN = "no candidate left can beat the best"
ESTIMATES_US = 10.0 * 1.2 ** np.arange(40)
EXACT = BoundedSpace(ESTIMATES_US, ESTIMATES_US)


def run(search, latency_of, width=1):
    """As the tuning loop does with no budget."""
    asked, told = [], 0
    while True:
        while len(asked) - told < width and not search.converged() and (trial := search.ask()):
            asked.append(trial)
        if told == len(asked):
            return [number for _, number in asked]
        search.tell(*asked[told], latency_of(asked[told][1]))
        told += 1


@pytest.mark.parametrize("width", [1, 16])
def test_a_result_at_the_lowest_floor_ends_its_task(width):
    search = BoundedSearch([EXACT, EXACT], 0)
    assert run(search, ESTIMATES_US.__getitem__, width) == [0, 0]
    assert search.converged() == PROVEN


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("first_us", [100.0, None])
def test_after_a_slow_or_failed_first_pick_only_the_next_is_tried(first_us, width):
    search = BoundedSearch([EXACT], 0)
    assert run(search, [first_us, *ESTIMATES_US[1:]].__getitem__, width) == [0, 1]


def test_a_poor_estimate_with_a_low_floor_is_tried():
    floors = np.where(np.arange(40) == 30, 5, ESTIMATES_US)
    search = BoundedSearch([BoundedSpace(ESTIMATES_US, floors)], 0)
    assert run(search, floors.__getitem__) == [0, 30]
    assert (search.best_us(0), search.converged()) == (5, PROVEN)


@pytest.mark.parametrize("width", [1, 16])
def test_fruitless_contenders_are_given_up_with_what_they_could_gain(width):
    search = BoundedSearch([BoundedSpace(ESTIMATES_US, np.full(40, 8.0)), EXACT], 0)
    assert len(run(search, ESTIMATES_US.__getitem__, width)) == 2 + PATIENCE
    assert "more than 10.00%" in search.converged()


def test_a_budget_can_be_spent_to_the_last_candidate():
    search = BoundedSearch([EXACT], 0)
    run(search, ESTIMATES_US.__getitem__)
    assert search.ask(only_unsolved=True) is None
    assert sorted(iter(search.ask, None)) == [(0, number) for number in range(1, 40)]


def test_a_hint_goes_first_and_the_best_still_wins():
    search = BoundedSearch([EXACT], 0)
    search.hint(0, 7)
    assert run(search, ESTIMATES_US.__getitem__) == [7, 0]


def test_a_preferred_strategy_gives_way_only_if_it_always_fails():
    space = replace(EXACT, preferred=np.arange(40) >= 20)
    assert run(BoundedSearch([space], 0), ESTIMATES_US.__getitem__) == [20]
    search = BoundedSearch([space], 0)
    run(search, lambda number: None if number >= 20 else ESTIMATES_US[number])
    assert search.best_us(0) == ESTIMATES_US[0]


def test_a_task_with_nothing_left_to_try_does_not_keep_the_others_going():
    search = BoundedSearch([replace(EXACT, preferred=np.arange(40) == 20), EXACT], 0)
    asked = run(search, lambda number: None if number == 20 else ESTIMATES_US[number])
    assert sorted(asked) == [0, 20]


@pytest.mark.parametrize("longest", [1, 2])
@pytest.mark.parametrize("target", ["mi50", "mi300x", "rx-7900-xtx"])
def test_the_floor_is_the_lowest_estimate_of_any_register_count(target, longest):
    task, gpu = models.main_task(models.attention(32, 512, 512, 64, "float16")), PRODUCTS[target]
    strategy = STRATEGIES["attention"]
    counts = np.arange(1, gpu.arch.max_registers + 1)[:, None]
    for knobs in strategy.spaces(task, gpu):
        for need in strategy.footprints(task, gpu, knobs):
            need = replace(need, longest=longest)
            lowest_us = breakdown(replace(need, registers=counts), gpu).latency_us.min(axis=0)
            np.testing.assert_allclose(floors_us([need], gpu), lowest_us)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (models.gemm(2048, 2048, 256), "mi50"),
        (models.conv([8, 32, 28, 28], [32, 1, 3, 3], pads=[1] * 4, group=32), "rx-7900-xtx"),
    ],
)
def test_the_pick_is_the_best_of_compiling_every_candidate(model, target):
    task, gpu = models.main_task(model), PRODUCTS[target]
    candidates = Candidates(task, gpu)
    # Few enough to compile, and with floors so close that the registers decide.
    few = np.argsort(candidates.floors_us, kind="stable")[: 4 * PATIENCE : 4]
    space = BoundedSpace(candidates.estimates_us[few], candidates.floors_us[few])
    latencies_us = np.array([compile_and_estimate(task, gpu, candidates[n])[1] for n in few])
    assert (space.floors_us <= latencies_us * (1 + 1e-12)).all()
    for seed in range(3):
        search = BoundedSearch([space], seed)
        run(search, latencies_us.__getitem__, width=16)
        assert math.isclose(search.best_us(0), latencies_us.min())
        assert search.converged() == PROVEN
