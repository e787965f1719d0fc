import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from multiprocessing import get_context

import pytest

from logs.curve import curve
from logs.database import LogError, NotALogError
from logs.records import CurvePoint, Trial
from logs.related import lessons, related_winners
from logs.store import open_log
from tests.log_records import RUN, SETUP, TASKS, kept
from tests.log_writer import write_trials

only_sqlite = pytest.mark.parametrize("new_location", ["sqlite"], indirect=True)


@pytest.fixture
def path(new_location):
    with open_log(path := new_location(), create=True) as log:
        run = log.start_run(RUN)
        unchecked = Trial("a", "tiled", {"x": 0}, 1.0, wall_s=1)
        failure = Trial("b", "tiled", {"x": 0}, cause="hang", message="no answer\0", wall_s=1)
        for trial in (kept("a", 10), failure, kept("b", 7), unchecked, kept("a", 4), kept("b", 9)):
            log.add_trial(run, trial, b"code" if trial.kept else None)
    return path


def test_a_run_comes_back_as_it_went_in(path):
    with open_log(path) as log:
        run = log.run()
        assert run == replace(RUN, id=run.id)
        assert log.winners(run) == {"a": kept("a", 4), "b": kept("b", 7)}
        assert log.outcomes(run) == {"a": {None: 3}, "b": {None: 2, "hang": 1}}
        assert (log.spent(run), log.binary("a4")) == ((6, 6), b"code")
        assert curve(log, run) == [CurvePoint(3, 3, 27), CurvePoint(5, 5, 15), CurvePoint(6, 6, 15)]


@pytest.mark.parametrize(
    "change", [{"measured": False}, {"compiler": "newer"}, {"gfx_override": "9.4.2"}]
)
def test_trials_count_only_in_their_own_set_up(path, change):
    with open_log(path) as log:
        assert len(log.winners(log.start_run(RUN))) == 2
        other = log.start_run(replace(RUN, setup=replace(SETUP, **change)))
        assert (log.winners(other), log.trials(other)) == ({}, [])
        assert related_winners(log, other)[0] == kept("a", 4)


def test_two_writers_and_a_reader_lose_no_rows(path):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool, open_log(path) as log:
        writers, counts = [pool.submit(write_trials, path, 150) for _ in range(2)], []
        while not all(writer.done() for writer in writers):
            counts.append(len(log.trials(log.run())))
        assert [writer.result() for writer in writers] == [150, 150]
        assert counts == sorted(counts)
        assert len(log.trials(log.run())) == 306


def altered(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


@only_sqlite
@pytest.mark.parametrize("create", [False, True])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: path.write_text("my notes, which are no database at all" * 9), "not a log"),
        (lambda path: altered(path, "drop table gfxtune_format"), "another program's"),
        (
            lambda path: altered(path, "update gfxtune_format set version = 99"),
            "format 99, from a newer",
        ),
    ],
)
def test_what_is_not_a_log_is_refused_and_left_alone(path, damage, reason, create):
    damage(path)
    before = path.read_bytes()
    with pytest.raises(NotALogError, match=reason), open_log(path, create):
        pass
    assert path.read_bytes() == before


def test_reading_creates_no_log(tmp_path):
    with pytest.raises(NotALogError, match="there is no log"), open_log(tmp_path / "none.db"):
        pass
    assert not list(tmp_path.iterdir())


@only_sqlite
@pytest.mark.parametrize(
    ("limit", "reason"),
    [("max_page_count = 1", "disk is full"), ("query_only = 1", "must be writable")],
)
def test_a_write_that_fails_says_why_and_loses_nothing(path, limit, reason):
    with open_log(path) as log:
        run = log.run()
        with log.database.transaction() as connection:
            connection.exec_driver_sql(f"PRAGMA {limit}")
        with pytest.raises(LogError, match=reason):
            log.add_trial(run, kept("a", 2), bytes(1 << 20))
    with open_log(path) as log:
        assert len(log.trials(run)) == 6


def test_other_tasks_on_the_same_architecture_are_lessons(path):
    with open_log(path) as log:
        (lesson,) = lessons(log, log.start_run(replace(RUN, tasks=TASKS[:1])), 9, trials_each=2)
        assert (lesson.gpu, lesson.trials) == (SETUP.gpu, [kept("b", 7), kept("b", 9)])
        assert (
            lessons(log, log.start_run(replace(RUN, setup=replace(SETUP, arch="gfx90a"))), 9, 9)
            == []
        )


def test_old_trials_are_left_out_but_can_be_looked_up(path):
    with open_log(path) as log:
        run = log.run()
        assert [trial.latency_us for trial in log.trials(run, latest=3)] == [10, 7, 1, 4, 9]
        assert log.result_of(run, Trial("b", "tiled", {"x": 0})).cause == "hang"
        assert log.result_of(run, Trial("b", "matrix", {"x": 0})) is None
        assert log.result_of(run, Trial("b", "tiled", {"x": 4})) is None


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:secret@/none?host={folder}",
        "postgresql://me@/none?host={folder}&password=secret",
        "postgresql://me:secret@localhost:port/none",
        "mysql://me:secret@/none",
    ],
)
def test_no_error_shows_a_password(url, tmp_path):
    with pytest.raises(LogError) as caught, open_log(url.format(folder=tmp_path.parent)):
        pass
    assert "secret" not in str(caught.value)
