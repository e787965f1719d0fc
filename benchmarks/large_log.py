"""The commands, and the daemon under load, on a log of a million trials.

    python -m benchmarks.large_log

All trials belong to one run of ResNet-50, the worst case: a short run's losers, repeated.
"""

import argparse
import asyncio
import os
import re
import sqlite3
import subprocess
import time
from contextlib import closing
from itertools import cycle
from pathlib import Path

import numpy as np
import uvloop

import tuner
from benchmarks.features import COMMAND, afresh, command, daemon
from logs.schema import trials
from logs.store import open_log
from logs.tallies import recount


def make_log(count: int) -> None:
    command("tune", "resnet50", "--target", "mi300x", "--trials", 200)
    columns = ", ".join(name for name in trials.c.keys() if name != "id")  # noqa: SIM118
    with closing(sqlite3.connect("gfxtune.db")) as log, log:
        while (missing := count - log.execute("select count(*) from trials").fetchone()[0]) > 0:
            losers = f"select {columns} from trials where not kept limit {missing}"
            log.execute(f"insert into trials ({columns}) {losers}")
    with open_log("gfxtune.db") as opened, opened.database.transaction(write=True) as connection:
        recount(connection)


def time_and_memory(*args: str) -> None:
    started, quiet = time.monotonic(), subprocess.DEVNULL
    process = subprocess.Popen([COMMAND, *args], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds, mib = time.monotonic() - started, usage.ru_maxrss >> 10
    print(f"{' '.join(args):40} {seconds:5.2f} s {mib:5} MiB in its largest process", flush=True)


async def one_client(server: str, paths: list[str], seconds: float) -> list[float]:
    """With no pause between requests. It is bare, since it shares the daemon's cores."""
    host, port = server.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    headers = f"HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {os.environ['GFXTUNE_TOKEN']}"
    end, times, turns = time.monotonic() + seconds, [], cycle(paths)
    while (started := time.monotonic()) < end:
        writer.write(f"GET {next(turns)} {headers}\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        times.append(time.monotonic() - started)
    writer.close()
    return times


async def under_load(server: str, paths: list[str], clients: int) -> None:
    each = await asyncio.gather(*(one_client(server, paths, 6) for _ in range(clients)))
    times_ms = np.concatenate(each) * 1000
    middle, tail = np.percentile(times_ms, [50, 99])
    print(
        f"{' '.join(paths):40} {len(times_ms)} requests, median {middle:.1f} ms, p99 {tail:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--clients", type=int, default=50)
    options = parser.parse_args()
    with afresh():
        make_log(options.trials)
        for args in (["show"], ["replay"], ["resume", "--trials", "1"]):
            time_and_memory(*args)
        with daemon() as server:
            client = tuner.connect(server)
            job = client.submit("resnet50", target="mi300x", trials=2 * options.trials)
            time.sleep(10)
            paths = [f"/api/jobs/{job.id}", "/api/jobs", "/api/runs/latest"]
            for chosen in (*([path] for path in paths), paths):
                uvloop.run(under_load(server, chosen, options.clients))
            print(f"the job is {client.job(job.id).state}, at {client.show().spent.trials} trials")
        time_and_memory("log", "merge", "gfxtune.db", "--log", "copy.db")
        size = Path("gfxtune.db").stat().st_size >> 20
        time_and_memory("log", "prune")
        print(f"pruned from {size} to {Path('gfxtune.db').stat().st_size >> 20} MiB")


if __name__ == "__main__":
    main()
