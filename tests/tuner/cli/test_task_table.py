"""The task table, on a prepared log."""

import pytest
from rich.console import Console

import tuner
from logs.store import open_log
from tests.conftest import Shell
from tests.log_records import add_long_run
from tuner.cli.task_table import task_table


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("long"))
    with open_log(shell.folder / "gfxtune.db", create=True) as log:
        add_long_run(log)
    return shell


def test_the_json_has_shares_and_nodes_and_keeps_the_models_order(shell):
    report = shell.json("show")
    for number, task in enumerate(report["tasks"]):
        assert task["nodes"] == [f"Conv '/layer{number}/{use}/Conv'" for use in ("first", "second")]
        assert task["share"] == pytest.approx(2 * task["latency_us"] / report["latency_us"])
        assert task["roofline_ratio"] == pytest.approx(1.5**number)


def test_the_slowest_come_first_and_the_tail_is_one_line(shell):
    _, *rows, tail = shell("show").stdout.partition("\n\n")[0].splitlines()
    assert len(rows) == 8
    assert rows[0].split()[:3] == ["conv3x3_1x112x112_29to64_add_relu", "33.3%", "2"]
    assert rows[0].rstrip().endswith("Conv '/layer29/first/Conv' +1")
    assert tail.split() == ["22", "more", "tasks", "3.9%", "44", "22"]


def test_all_lists_every_task_and_node(shell):
    text = shell("show", "--all").stdout
    assert "more tasks" not in text and text.count("/second/Conv'") == 30


def test_a_narrow_terminal_loses_columns_and_breaks_no_name(shell):
    report, narrow = tuner.show(log=shell.folder / "gfxtune.db"), Console(width=80)
    with narrow.capture() as captured:
        narrow.print(task_table(report, 8, narrow))
    assert len(captured.get().splitlines()) == 10 and "roofline" in captured.get()


def test_a_real_run_records_its_nodes_and_counts_the_launch(tuned):
    tasks = tuner.show(log=tuned.folder / "gfxtune.db").tasks
    assert tasks[0].nodes == ["Conv at 'v0'"]
    assert all(1 <= task.latency_us / task.roofline_us < 3 for task in tasks)
