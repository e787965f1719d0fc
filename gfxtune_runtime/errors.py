"""The errors that a user is shown in place of a traceback."""


class GfxtuneError(Exception):
    """The work failed."""

    exit_code = 1


class InputError(GfxtuneError, ValueError):
    """What was asked for is wrong."""

    exit_code = 2
