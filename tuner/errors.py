"""The errors that a user is shown in place of a traceback: the runtime's, and the tuner's own."""

from collections.abc import Iterator
from contextlib import contextmanager

from gfxtune_runtime.errors import GfxtuneError, InputError

__all__ = ["GfxtuneError", "InputError", "StorageError", "TrialError", "writing"]


class StorageError(GfxtuneError, OSError):
    """A file cannot be written, as on a full disk."""


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Names `what` in a failure to write it, since the system's error for a full disk does not."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {what}: {error.strerror or error}") from error


class TrialError(GfxtuneError):
    """One candidate failed. The log keeps the cause, and tuning goes on."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause
        self.message = message

    def __str__(self) -> str:
        return self.message
