"""One measurement at a time on a GPU, among all processes and users of a machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tuner.locking import locked
from tuner.measure.devices import Device

# Unlike /tmp, it is the same for a service with PrivateTmp; unlike /run/lock, anyone may write it.
_FOLDER = Path("/dev/shm")


def _lock_file(device: Device, role: str) -> Path:
    path = _FOLDER / f"gfxtune-{device.bus}.{role}"
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    return path


@contextmanager
def sole_use(device: Device) -> Iterator[None]:
    with ExitStack() as held:
        # Whoever waits holds the first lock, so that a busy tuner cannot starve another.
        with locked(_lock_file(device, "next")):
            held.enter_context(locked(_lock_file(device, "now")))
        yield
