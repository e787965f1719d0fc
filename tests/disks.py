"""Files that cannot be written, even by root: for their mode, or since their disk is full."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def obeying_modes(shell):
    if os.geteuid() == 0:
        shell.prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]
    return shell


@contextmanager
def small_disk(shell, name, size="8m"):
    """Mounts a disk for the shell's commands alone, and gives the path by which we reach it."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs user and mount namespaces")
    (point := shell.folder / name).mkdir()
    script = f'mount -t tmpfs -o size={size} disk "$0" && echo mounted && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, point], **pipes) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        entering = ["nsenter", "-t", str(holder.pid), "-U", "-m", "--preserve-credentials"]
        shell.prefix = [*entering, "env", "-C", str(shell.folder)]
        yield Path(f"/proc/{holder.pid}/root{point}")


def fill(disk, leaving=0):
    with (disk / "filler").open("ab", buffering=0) as filler:
        with suppress(OSError):
            while True:
                filler.write(bytes(1 << 16))
        filler.truncate(filler.tell() - leaving)
