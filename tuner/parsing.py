"""Times and shapes as users type them."""

import re
from collections.abc import Sequence

from tuner.errors import InputError

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def parse_seconds(text: str | None) -> float | None:
    if text is None:
        return None
    part = r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*"
    parts = re.findall(part, text.lower())
    if (
        not parts
        or re.sub(part, "", text.lower()).strip()
        or any(u not in _SECONDS for _, u in parts)
    ):
        raise InputError(f"the time {text!r} is not of the form 90s, 5m or 1h30m")
    if len(parts) > 1 and not all(unit for _, unit in parts):
        raise InputError(f"the time {text!r} is ambiguous: give each number its unit, as in 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_shapes(texts: Sequence[str]) -> dict[str, list[list[int]]]:
    shapes: dict[str, list[list[int]]] = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        extents = re.split(r"\s*[xX\u00d7,]\s*", sizes.strip(" []()"))
        if not name or not all(re.fullmatch(r"[0-9]{1,12}", extent) for extent in extents):
            raise InputError(f"the shape {text!r} is not of the form input=1x3x224x224")
        shapes.setdefault(name, []).append([int(extent) for extent in extents])
    return shapes
