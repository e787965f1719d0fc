"""One measurement at a time on a GPU, among all processes and users of a machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gfxtune_runtime.devices import AttachedGpu
from tuner.locking import locked

# Unlike /tmp, it is the same for a service with PrivateTmp; unlike /run/lock, anyone may write it.
_FOLDER = Path("/dev/shm")


def _lock_file(device: AttachedGpu, role: str) -> Path:
    path = _FOLDER / f"gfxtune-{device.bus}.{role}"
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    return path


@contextmanager
def sole_use(device: AttachedGpu) -> Iterator[None]:
    with ExitStack() as held:
        # Whoever waits holds the first lock, so that a busy tuner cannot starve another.
        with locked(_lock_file(device, "next")):
            held.enter_context(locked(_lock_file(device, "now")))
        yield
