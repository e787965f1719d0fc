"""Times, shapes, names and precisions as users write them: in a command, a form or Python."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.errors import InputError

Shapes = dict[str, list[list[int]]]
"""For each input one shape, or one for each variant of the model."""

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_NUMBER_AND_UNIT = r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*"
_PRECISIONS = {
    **dict.fromkeys(("fp32", "f32", "float32"), "fp32"),
    **dict.fromkeys(("fp16", "f16", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}


def parse_precision(given: object) -> str:
    """Also from a type of NumPy or PyTorch. What is unknown is left for `Choices` to refuse."""
    name = getattr(given, "__name__", str(given))
    return _PRECISIONS.get(name.strip().lower().removeprefix("torch."), name)


def parse_seconds(text: str) -> float:
    parts = re.findall(_NUMBER_AND_UNIT, text.lower())
    rest = re.sub(_NUMBER_AND_UNIT, "", text.lower()).strip()
    units = [unit for _, unit in parts]
    if not parts or rest or any(unit not in _SECONDS for unit in units):
        raise InputError(f"the time {text!r} is not of the form 90s, 5m or 1h30m")
    if len(parts) > 1 and not all(units):
        raise InputError(f"the time {text!r} is ambiguous: give each number its unit, as in 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def write_seconds(seconds: float) -> str:
    return f"{seconds:f}s"


def parse_shapes(texts: Sequence[str]) -> Shapes:
    shapes: Shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        extents = re.split(r"\s*[xX\u00d7,]\s*", sizes.strip(" []()"))
        if not name or not all(re.fullmatch(r"[0-9]{1,12}", extent) for extent in extents):
            raise InputError(f"the shape {text!r} is not of the form input=1x3x224x224")
        shapes.setdefault(name, []).append([int(extent) for extent in extents])
    return shapes


def write_shapes(shapes: Shapes) -> list[str]:
    return [f"{name}={'x'.join(map(str, shape))}" for name in shapes for shape in shapes[name]]


def listed_shapes(given: Mapping[str, Any]) -> Shapes:
    """In Python, an input has one shape or several, of any kind of integer."""
    return {name: _shapes_of_input(name, each) for name, each in given.items()}


def _shapes_of_input(name: str, given: Any) -> list[list[int]]:
    try:
        several = given if len(given) and hasattr(given[0], "__len__") else [given]
        return [[operator.index(extent) for extent in shape] for shape in several]
    except TypeError as error:
        raise InputError(f"the shape of {name!r} must be whole numbers, not {given!r}") from error


def listed_names(given: Any) -> list[str]:
    """In Python, one tensor's name or several. Each counts once."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InputError(f"outputs must be a list of tensors' names, not {given!r}")
    return list(dict.fromkeys(names))
