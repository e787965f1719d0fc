"""Lets SIGTERM and SIGHUP end the process in good order."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class _Terminated(SystemExit):
    """Unwinds the stack."""


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """A signal that would end the process at once first unwinds the block, and then ends it.
    One that the program handles or ignores, as under `nohup`, is left to the program."""
    received: list[int] = []

    def unwind(number: int, _: FrameType | None) -> None:
        received.append(number)
        # `timeout` and a closing terminal each send two, and the second must not cut in.
        if not isinstance(sys.exception(), _Terminated):
            raise _Terminated(128 + number)

    fatal = []
    if threading.current_thread() is threading.main_thread():
        fatal = [
            n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL
        ]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            if signal.getsignal(number) is unwind:
                signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
