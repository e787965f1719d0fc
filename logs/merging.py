"""Copies one log into another. A run, or a candidate of a set-up, that both have stays one."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, Select, Table, func, select

from logs.database import Database
from logs.schema import binaries, run_tasks, runs, setups, tallies, tasks, trials
from logs.store import Log, id_of, insert_row
from logs.tallies import recount

_BATCH = 5000
Values = dict[str, Any]


@dataclass(frozen=True)
class Merged:
    runs: int
    trials: int
    duplicates: int
    """Trials that the log had already."""


class _Merger:
    def __init__(self, origin: Database, source: Connection, target: Connection) -> None:
        self.origin = origin
        self.source = source
        self.target = target
        self.new_ids: dict[str, dict[int, int]] = {"setup_id": {}, "task_id": {}, "run_id": {}}

    def read(self, query: Select[*tuple[Any, ...]]) -> Iterator[Row[*tuple[Any, ...]]]:
        """From the source, which an error must name in place of the target."""
        with self.origin.translated_errors():
            yield from self.source.execute(query)

    def rows(self, table: Table) -> Iterator[Values]:
        """The source's, with the target's ids for what they refer to."""
        everything = select(table).order_by(*table.primary_key).execution_options(yield_per=_BATCH)
        for row in map(Row._asdict, self.read(everything)):
            yield row | {key: ids[row[key]] for key, ids in self.new_ids.items() if key in row}

    def copy_by_key(self, table: Table, reference: str) -> None:
        for row in self.rows(table):
            old = row.pop("id")
            self.new_ids[reference][old] = id_of(self.target, table, **row)

    def copy_runs(self) -> int:
        known, new = dict(self.target.execute(select(runs.c.uid, runs.c.id)).all()), set()
        for row in self.rows(runs):
            old = row.pop("id")
            if row["uid"] not in known:
                known[row["uid"]] = insert_row(self.target, runs, row | {"merged": True})
                new.add(known[row["uid"]])
            self.new_ids["run_id"][old] = known[row["uid"]]
        if entries := [row for row in self.rows(run_tasks) if row["run_id"] in new]:
            self.target.execute(run_tasks.insert(), entries)
        return len(new)

    def copy_binaries(self) -> None:
        known = set(self.target.scalars(select(binaries.c.sha256)))
        for sha256 in {row.sha256 for row in self.read(select(binaries.c.sha256))} - known:
            ((data,),) = self.read(select(binaries.c.data).where(binaries.c.sha256 == sha256))
            self.target.execute(binaries.insert(), {"sha256": sha256, "data": data})

    def _pruned_lengths(self) -> dict[int, int]:
        """Pruned trials are known only by their place in their run. So for each run that is
        pruned in either log: how many of its trials the target has."""
        pruned = select(trials.c.run_id).where(trials.c.candidate.is_(None)).distinct()
        theirs = {self.new_ids["run_id"][run] for (run,) in self.read(pruned)}
        either = theirs | set(self.target.scalars(pruned))
        lengths = select(tallies.c.run_id, func.sum(tallies.c.trials)).group_by(tallies.c.run_id)
        return {run: count for run, count in self.target.execute(lengths) if run in either}

    def copy_trials(self) -> tuple[int, int]:
        identity = trials.c.setup_id, trials.c.task_id, trials.c.candidate
        tried = select(*identity).where(trials.c.candidate.is_not(None))
        known = set(map(tuple, self.target.execute(tried)))
        leaders = tried.add_columns(trials.c.latency_us).where(trials.c.kept)
        checked_us = {tuple(key): us for *key, us in self.target.execute(leaders)}
        lengths, places, added = self._pruned_lengths(), Counter[int](), 0
        batch: list[Values] = []
        for row in self.rows(trials):
            del row["id"]
            run, key = row["run_id"], tuple(row[column.name] for column in identity)
            places[run] += row["count"]
            if key in known:
                if row["kept"] and row["latency_us"] < checked_us.get(key, math.inf):
                    self._adopt(row, key)
            elif row["kept"] or places[run] > lengths.get(run, 0):
                batch.append(row)
                added += row["count"]
            if len(batch) == _BATCH:
                self.target.execute(trials.insert(), batch)
                batch.clear()
        if batch:
            self.target.execute(trials.insert(), batch)
        return added, places.total() - added

    def _adopt(self, row: Values, key: tuple[int, ...]) -> None:
        """Of two records of a candidate, the one that can win stays: no winner is lost."""
        result = "latency_us", "cause", "message", "binary_sha256", "registers", "kept"
        same = trials.update().filter_by(setup_id=key[0], task_id=key[1], candidate=key[2])
        self.target.execute(same.values({name: row[name] for name in result}))


def merge(source: Log, into: Log) -> Merged:
    """All of it or, on any failure, nothing. A daemon's jobs stay behind."""
    with source.database.transaction() as theirs, into.database.transaction(write=True) as ours:
        merger = _Merger(source.database, theirs, ours)
        merger.copy_by_key(setups, "setup_id")
        merger.copy_by_key(tasks, "task_id")
        new_runs = merger.copy_runs()
        added, duplicates = merger.copy_trials()
        merger.copy_binaries()
        recount(ours)
    return Merged(new_runs, added, duplicates)
