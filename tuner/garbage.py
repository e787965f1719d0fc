"""The garbage collector's setting in processes of our own. A caller's is left as it is."""

import gc


def collect_seldom() -> None:
    """At Python's default, collections take a tenth of the time to import and to read a model."""
    gc.set_threshold(100_000)
