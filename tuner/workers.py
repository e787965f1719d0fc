"""Persistent worker processes, for work that may crash or hang."""

import errno
import importlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from tuner.errors import GfxtuneError, StorageError, TrialError
from tuner.garbage import collect_seldom

Result = TypeVar("Result")
Outcome = tuple[Any, GfxtuneError | None]
"""A result or an error, in a form that can pass between processes."""

# -P keeps the working directory, where a user may have a `logs` folder, off the import path.
_BOOT = "import sys; sys.path.append(sys.argv[1]); from tuner.workers import serve; serve()"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class ClosedError(Exception):
    """The pool was closed under a call; that says nothing about the call."""


class Workers(Protocol):
    """Processes that any thread may call, on this machine or on a cluster."""

    size: int

    def call(self, function: Callable[..., Result], *args: Any, deadline_s: float) -> Result:
        """Raises what the function raised, or TrialError with the cause "crash" or "hang"."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def outcome_of(work: Callable[[], Any]) -> Outcome:
    try:
        return work(), None
    except GfxtuneError as error:
        return None, error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            # It says nothing about the candidate, so the log must not hold it against it.
            return None, StorageError(f"cannot write a temporary file: {error.strerror}")
        return None, TrialError("error", f"{type(error).__name__}: {error}"[:1000])


def serve() -> None:
    """A worker's main loop."""

    def die_with_parent() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=die_with_parent, daemon=True).start()
    collect_seldom()
    connection = Connection(int(sys.argv[2]))
    for module in sys.argv[3:]:
        importlib.import_module(module)
    with suppress(EOFError, ConnectionError):
        while True:
            function, args = connection.recv()
            os.ftruncate(2, 0)
            connection.send(outcome_of(partial(function, *args)))


class Worker:
    """One process. After a crash or a hang, the next call starts another."""

    def __init__(self, preload: Sequence[str], single_threaded: bool) -> None:
        self._preload, self._closed = preload, False
        self._environment = os.environ | (_ONE_THREAD if single_threaded else {})
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        root = str(Path(__file__).parent.parent)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, root, str(theirs.fileno()), *self._preload],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[theirs.fileno()],
            env=self._environment,
            process_group=0,
        )
        theirs.close()

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            # A process stuck in the GPU driver may outlast even SIGKILL.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self._process.returncode = self._process.returncode or -signal.SIGKILL

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.kill()

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode or 0
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        self._output.seek(0)
        lines = self._output.read()[-2000:].decode(errors="replace").strip().splitlines()
        return f"the worker died ({how})" + (f": {lines[-1]}" if lines else "")

    def call(self, function: Callable[..., Result], *args: Any, deadline_s: float | None) -> Result:
        with self._lock:
            if not self._closed and self._process.poll() is not None:
                self._start()
        try:
            self._connection.send((function, args))
            if not self._connection.poll(deadline_s):
                self.kill()
                raise TrialError("hang", f"no answer in {deadline_s:.0f} s")
            result, error = self._connection.recv()
        except (EOFError, OSError) as lost:
            if self._closed:
                raise ClosedError from lost
            message = self._last_words()
            self.kill()
            raise TrialError("crash", message) from lost
        if error is not None:
            raise error
        return cast(Result, result)


class Pool:
    """Workers on this machine."""

    def __init__(self, size: int, preload: Sequence[str], single_threaded: bool = True) -> None:
        self.size = size
        self._workers = [Worker(preload, single_threaded) for _ in range(size)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def call(self, function: Callable[..., Result], *args: Any, deadline_s: float) -> Result:
        worker = self._idle.get()
        try:
            return worker.call(function, *args, deadline_s=deadline_s)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
