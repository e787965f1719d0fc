"""Merging and pruning."""

import random
from dataclasses import replace

import pytest

from logs.curve import curve
from logs.merging import Merged, merge
from logs.pruning import prune
from logs.records import Trial
from logs.store import open_log
from tests.log_records import RUN, SETUP, TASKS, kept


def fill(log, seed, run=RUN, count=60):
    """Trials as a search makes them: those that lead their task are kept, with their code."""
    draw, run = random.Random(seed), log.start_run(run)
    for number in range(count):
        task, latency_us = draw.choice(run.tasks).key, draw.uniform(1, 99)
        trial = Trial(task, "tiled", {"seed": seed, "x": number}, wall_s=draw.random())
        leads = latency_us < getattr(log.winners(run).get(task), "latency_us", 100)
        if draw.random() < 0.2:
            log.add_trial(run, replace(trial, cause=draw.choice(["lds", "hang"])))
        else:
            trial = replace(trial, latency_us=latency_us, kept=leads)
            code = f"{seed} {number}"
            log.add_trial(run, replace(trial, binary_sha256=code), code.encode() if leads else None)


def everything_shown(log):
    return [
        (
            curve(log, run),
            log.outcomes(run),
            [round(total, 6) for total in log.spent(run)],
            {task: (t, log.binary(t.binary_sha256)) for task, t in log.winners(run).items()},
        )
        for run in sorted(log.runs(99), key=lambda run: run.id)
    ]


@pytest.fixture
def log(new_location):
    with open_log(new_location(), create=True) as opened:
        fill(opened, 1)
        fill(opened, 2, replace(RUN, tasks=TASKS[1:]))
        fill(opened, 3, replace(RUN, setup=replace(SETUP, compiler="another")))
        yield opened


@pytest.fixture
def other(tmp_path):
    with open_log(tmp_path / "other.db", create=True) as opened:
        yield opened


def test_pruning_changes_no_winner_count_or_curve(log):
    before = everything_shown(log)
    pruned = prune(log)
    assert pruned.trials > 140 and pruned.binaries > 3
    assert all(trial.kept for trial in log.trials(log.run(1)))
    assert everything_shown(log) == before
    assert (prune(log).trials, everything_shown(log)) == (0, before)


@pytest.mark.parametrize("pruned", ["neither", "original", "copy", "both"])
def test_merging_copies_everything_once(log, other, pruned):
    before = everything_shown(log)
    assert merge(log, other) == Merged(runs=3, trials=180, duplicates=0)
    for name, each in (("original", log), ("copy", other)):
        if pruned in (name, "both"):
            prune(each)
    assert merge(log, other) == merge(other, log) == Merged(runs=0, trials=0, duplicates=180)
    assert everything_shown(log) == everything_shown(other) == before


def test_copies_that_went_separate_ways_join_again(log, other):
    merge(log, other)
    log.add_trial(log.run(1), kept("a", 0.5), b"mine")
    other.add_trial(other.run(1), kept("b", 0.25), b"theirs")
    fill(other, 4)
    assert merge(other, log) == Merged(runs=1, trials=61, duplicates=180)
    assert log.run().id == 3
    winners = log.winners(log.run(1))
    assert [log.binary(winners[task].binary_sha256) for task in "ab"] == [b"mine", b"theirs"]


def test_of_two_records_of_a_candidate_the_checked_one_stays(log, other):
    winner = kept("a", 0.5)
    log.add_trial(log.run(1), replace(winner, kept=False))
    other.add_trial(other.start_run(RUN), winner, b"code")
    assert merge(other, log) == Merged(runs=1, trials=0, duplicates=1)
    assert log.winners(log.run(1))["a"] == winner
    assert log.binary(winner.binary_sha256) == b"code"
