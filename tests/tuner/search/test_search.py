from collections import Counter

import numpy as np
import pytest

from hwparams.products import PRODUCTS
from strategies.interface import product
from strategies.registry import STRATEGIES
from tests import models
from tests.conftest import ROOT
from tuner.search.candidates import MAX_SLOWDOWN, Candidates
from tuner.search.estimate import roofline_us
from tuner.search.progress import MIN_RESULTS, Space
from tuner.search.search import Search

KNOBS = product(a=range(12), b=range(12), c=range(12))
LATENCIES = 10 + (KNOBS["a"] - 8) ** 2 + (KNOBS["b"] - 3) ** 2 + 2.0 * abs(KNOBS["c"] - 5)


FEATURES = {f"knob.{name}": values for name, values in KNOBS.items()}


def space(**options):
    return Space.of_table(FEATURES, np.full(12**3, 30.0), **options)


def run(search, trials, latency=lambda task, number: LATENCIES[number]):
    asked = []
    while len(asked) < trials and (trial := search.ask()):
        search.tell(*trial, latency(*trial))
        asked.append(trial)
    return asked


@pytest.mark.parametrize("seed", range(3))
def test_it_learns_what_the_estimate_does_not_know(seed):
    search = Search([space()], seed)
    asked = run(search, 120)
    assert len(set(asked)) == 120
    # As many random draws find it one time in fourteen.
    assert search.best_us(0) == LATENCIES.min()


def test_the_first_pick_is_the_best_estimate():
    assert Search([Space.of_table(FEATURES, LATENCIES)], 0).ask() == (0, int(np.argmin(LATENCIES)))


def test_the_budget_goes_where_most_can_be_gained():
    spaces = [space(weight=1), space(weight=10), space(weight=10, floor_us=100)]
    counts = Counter(task for task, _ in run(Search(spaces, 0), 150))
    assert counts[1] > 2 * max(counts[0], counts[2])
    assert min(counts.values()) >= MIN_RESULTS


def test_what_it_is_told_it_never_asks():
    search = Search([space()], 0)
    for number in range(3, 12**3):
        search.tell(0, number, LATENCIES[number])
    assert sorted(run(search, 10)) == [(0, 0), (0, 1), (0, 2)]


def test_a_preferred_strategy_gives_way_only_if_it_always_fails():
    preferred = KNOBS["a"] == 0
    assert all(preferred[number] for _, number in run(Search([space(preferred=preferred)], 0), 30))
    search = Search([space(preferred=preferred)], 0)
    run(search, 20, lambda task, number: None if preferred[number] else LATENCIES[number])
    assert search.best_us(0) < np.inf


@pytest.mark.parametrize("target", ["r9-nano", "mi300x", "rx-7900-xtx"])
def test_candidates_keep_within_the_gpu_and_near_the_best(target):
    task, gpu = (
        models.main_task(models.conv([4, 64, 28, 28], [128, 64, 1, 1])),
        PRODUCTS[target].with_max_threads(128),
    )
    candidates = Candidates(task, gpu)
    assert candidates.rejected["workgroup"] > 0
    assert roofline_us(task, gpu) < candidates.estimates_us.min()
    assert candidates.estimates_us.max() < MAX_SLOWDOWN * candidates.estimates_us.min()
    for number in np.random.default_rng(0).integers(len(candidates), size=40):
        choice = candidates[number]
        assert candidates.number_of(choice) == number
        for need in STRATEGIES[choice.strategy].footprints(task, gpu, choice.knobs):
            assert need.threads <= 128 and need.threads % gpu.arch.wave_size == 0
            assert need.lds_bytes <= 65536


def test_it_converges_and_says_why():
    search, trials = Search([space()], 0), 0
    while not (reason := search.converged()):
        trials += len(run(search, 1))
    assert search.best_us(0) == LATENCIES.min()
    assert 60 <= trials < 200
    assert "unlikely to gain 1%" in reason


def test_the_final_stretch_stays_next_to_the_winner():
    search = Search([space()], 0)
    best = min((number for _, number in run(search, 20)), key=LATENCIES.__getitem__)
    _, chosen = search.ask(local=True)
    assert sum(values[chosen] != values[best] for values in KNOBS.values()) == 1


def test_another_tasks_results_guide_the_very_first_pick():
    search, numbers = Search([space()], 0), np.random.default_rng(0).choice(12**3, 300)
    features = {name: values[numbers] for name, values in FEATURES.items()}
    search.teach(features, np.full(300, 300.0), 10 * LATENCIES[numbers])
    assert LATENCIES[search.ask()[1]] < np.percentile(LATENCIES, 5)


def test_it_learns_to_avoid_what_fails():
    search = Search([space()], 0)
    asked = run(
        search, 100, lambda task, number: None if KNOBS["c"][number] > 5 else LATENCIES[number]
    )
    assert sum(KNOBS["c"][number] > 5 for _, number in asked[50:]) < 20


def test_the_recorded_spaces_script_prints_its_score_last(gfxtune):
    rows = [
        f"{a},{'xyz'[a % 3]},{10 + abs(a - 7)},{'ok' if a != 3 else 'failed'}" for a in range(30)
    ]
    (gfxtune.folder / "space.csv").write_text("\n".join(["size,kind,time_ms,status", *rows]))
    script = ROOT / "benchmarks" / "recorded_search.py"
    printed = gfxtune(script, "space.csv", "--budget", 25, "--seeds", 2, python=True).stdout
    assert float(printed.splitlines()[-1]) == 1


@pytest.mark.parametrize("target", ["r9-nano", "mi50", "mi210", "mi355x", "rx-9070-xt"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_no_estimate_is_under_the_roofline(target, dtype):
    for model in (
        models.conv([32, 256, 28, 28], [256, 256, 3, 3], dtype, pads=[1] * 4),
        models.conv([32, 96, 56, 56], [96, 1, 3, 3], dtype, pads=[1] * 4, group=96),
        models.gemm(1, 1024, 4096, dtype),
        models.attention(32, 512, 512, 64, dtype),
    ):
        task, gpu = models.main_task(model), PRODUCTS[target]
        assert roofline_us(task, gpu) <= Candidates(task, gpu).estimates_us.min()
