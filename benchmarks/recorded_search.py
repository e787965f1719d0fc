"""Runs the product's search on a space whose every point was timed on a real GPU.

    python benchmarks/recorded_search.py FILE.csv --budget 100 --seeds 20

The columns before `time_ms` are the parameters, and all that the search is told. A row whose
`status` is not `ok` fails, and costs a trial. The last line is the mean of optimum / best found.
"""

import argparse
import csv
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.search.interface import is_final_stretch
from tuner.search.progress import Space
from tuner.search.search import Search


def numeric(values: list[str]) -> Array:
    """A parameter whose values are words gets a number for each."""
    try:
        return np.array(values, np.float64)
    except ValueError:
        return np.unique(values, return_inverse=True)[1].astype(np.float64)


def read_space(path: Path) -> tuple[Space, list[float | None]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if not rows or "time_ms" not in rows[0]:
        raise SystemExit(f"{path} has no rows, or no column time_ms")
    names = list(rows[0])[: list(rows[0]).index("time_ms")]
    knobs = {f"knob.{name}": numeric([row[name] for row in rows]) for name in names}
    times = [float(row["time_ms"]) if row.get("status", "ok") == "ok" else None for row in rows]
    return Space.of_table(knobs, np.ones(len(rows))), times


def score(space: Space, times: list[float | None], budget: int, seed: int) -> float:
    search = Search([space], seed)
    for trial in range(budget):
        if asked := search.ask(local=is_final_stretch(trial / budget)):
            search.tell(*asked, times[asked[1]])
    return min(time for time in times if time is not None) / search.best_us(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--budget", type=int, default=100, help="trials")
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        scores = list(
            pool.map(
                partial(score, *read_space(options.file), options.budget), range(options.seeds)
            )
        )
    print("by seed:", *(f"{value:.3f}" for value in scores))
    print(f"{mean(scores):.4f}")
