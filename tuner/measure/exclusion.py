"""One measurement at a time on a GPU, among all processes and users of a machine."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tuner.measure.devices import Device

# Unlike /tmp, it is the same for a service with PrivateTmp; unlike /run/lock, anyone may write it.
_FOLDER = Path("/dev/shm")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # Creating is a step of its own, since O_CREAT is refused on another user's file here.
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def sole_use(device: Device) -> Iterator[None]:
    """Ends with its process, however that ends."""
    with ExitStack() as held:
        # Whoever waits holds the first lock, so that a busy tuner cannot starve another.
        with _locked(_FOLDER / f"gfxtune-{device.bus}.next"):
            held.enter_context(_locked(_FOLDER / f"gfxtune-{device.bus}.now"))
        yield
