"""The options that tell one job or run from another, in a few words each."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from logs.records import Budget
from tuner.errors import InputError
from tuner.options import OPTIONS, as_written

_NEED_NO_LABEL = "dtype", "shape"
_SHOWN_ELSEWHERE = "target", "device", "schedules"
_MAX_VALUES = 3
"""Of one option. A decoder has dozens of inputs, each with a shape."""


def _budget_in_words(budget: Budget) -> str:
    limits = []
    if budget.trials is not None:
        limits.append(f"{budget.trials} trial{'' if budget.trials == 1 else 's'}")
    if budget.seconds is not None:
        limits.append(f"{budget.seconds:.0f} s")
    return " or ".join(limits) or "until it converges"


def settings_of(options: Mapping[str, Any], budget: Budget) -> list[str]:
    """`options` are those that the log holds. The GPU is left out."""
    given = {
        name: options[name]
        for name in sorted(OPTIONS, key=lambda name: name != "dtype")
        if options.get(name) and name not in _SHOWN_ELSEWHERE
    }
    words = []
    with suppress(InputError):  # Damaged shapes must not keep a list of jobs from being shown.
        for flag, written in as_written(given).items():
            label = "" if flag in _NEED_NO_LABEL else f"{flag.replace('_', ' ')} "
            values = written if isinstance(written, list) else [written]
            words += [f"{label}{value}" for value in values[:_MAX_VALUES]]
            if len(values) > _MAX_VALUES:
                words[-1] += f" and {len(values) - _MAX_VALUES} more"
    if options.get("sample_sha256"):
        words.append("real inputs")
    if options.get("schedules"):
        words.append("from schedules")
    is_rebuild = options.get("schedules") and budget == Budget()
    return words if is_rebuild else [*words, _budget_in_words(budget)]
