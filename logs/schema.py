"""The tables. A change here needs a step in `migrations`, and a kept sample of the old format."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
)

from logs.json_columns import (
    CheckedJson,
    KnobsText,
    is_definition,
    is_gpu,
    is_integers_by_name,
    is_options,
)

metadata = MetaData()


def _required(name: str, *kind: Any, **options: Any) -> Column[Any]:
    return Column(name, *kind, nullable=False, **options)


def _id() -> Column[int]:
    return Column("id", Integer, primary_key=True)


format_table = Table("gfxtune_format", metadata, _required("version", Integer))

# Latencies compare only within one set-up.
setups = Table(
    "setups",
    metadata,
    _id(),
    _required("key", Text, unique=True),
    _required("arch", Text),
    _required("gpu", CheckedJson("setups.gpu", is_gpu)),
    _required("measured", Boolean),
    _required("evicted_bytes", BigInteger),
    _required("gfx_override", Text),
    _required("compiler", Text),
    _required("preferred_strategy", Text),
)

tasks = Table(
    "tasks",
    metadata,
    _id(),
    _required("key", Text, unique=True),
    _required("definition", CheckedJson("tasks.definition", is_definition)),
)

runs = Table(
    "runs",
    metadata,
    _id(),
    _required("setup_id", ForeignKey("setups.id")),
    _required("started", Text),
    _required("model", Text),
    _required("model_sha256", Text),
    # With the run's outline, under that key.
    _required("options", CheckedJson("runs.options", is_options)),
    Column("budget_trials", Integer),
    Column("budget_s", Double),
    Column("stopped", Text),
    # The same in every log that the run is merged into.
    _required("uid", Text, server_default=""),
    _required("merged", Boolean, server_default=false()),
    Index("runs_by_uid", "uid", unique=True),
)

run_tasks = Table(
    "run_tasks",
    metadata,
    Column("run_id", ForeignKey("runs.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("task_id", ForeignKey("tasks.id")),
    _required("name", Text),
    _required("weight", Integer),
    _required("flops", BigInteger),
    _required("roofline_us", Double),
    _required("rejected", CheckedJson("run_tasks.rejected", is_integers_by_name)),
)

binaries = Table(
    "binaries", metadata, Column("sha256", Text, primary_key=True), _required("data", LargeBinary)
)

trials = Table(
    "trials",
    metadata,
    _id(),
    _required("run_id", ForeignKey("runs.id"), index=True),
    _required("setup_id", ForeignKey("setups.id")),
    _required("task_id", ForeignKey("tasks.id")),
    _required("strategy", Text),
    _required("knobs", KnobsText),
    Column("latency_us", Double),
    Column("cause", Text),
    Column("message", Text),
    Column("binary_sha256", Text),
    Column("registers", Integer),
    _required("kept", Boolean),
    _required("wall_s", Double),
    # A hash of the strategy and the knobs; null in a row that stands for `count` pruned trials.
    Column("candidate", BigInteger),
    _required("count", Integer, server_default="1"),
    Index("trials_by_task", "setup_id", "task_id", "kept", "cause"),
    Index("trials_by_candidate", "setup_id", "task_id", "candidate"),
)

# Sums over `trials`, so that a report takes no longer as the log grows.
tallies = Table(
    "tallies",
    metadata,
    Column("run_id", ForeignKey("runs.id"), primary_key=True),
    Column("task_id", ForeignKey("tasks.id"), primary_key=True),
    Column("cause", Text, primary_key=True),  # empty for trials that worked
    _required("trials", Integer),
    _required("wall_s", Double),
)

# The queue checks its JSON itself, so that one damaged job does not stop the others.
jobs = Table(
    "jobs",
    metadata,
    _id(),
    _required("key", Text, unique=True),
    _required("home", Text),
    _required("name", Text),
    _required("model", Text),
    _required("options", JSON),
    Column("budget_trials", Integer),
    Column("budget_s", Double),
    _required("submitted", Text),
    _required("state", Text, index=True),
    Column("run", ForeignKey("runs.id")),
    Column("error", Text),
    _required("notes", JSON),
)
