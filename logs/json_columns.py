"""The columns that hold JSON. Each value is checked as it is read, since a log may be damaged."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from sqlalchemy import JSON, Dialect, Text, TypeDecorator

_UNREADABLE = object()
_MAX_DEPTH = 8
"""Of a GPU's description and of options, which need five levels."""


class DamagedValueError(Exception):
    def __init__(self, column: str) -> None:
        super().__init__(f"{column} does not hold the JSON that it should")


def parse(text: str | bytes) -> Any:
    """What is not JSON becomes a value that no check accepts, so that the column gets named."""
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return _UNREADABLE


def _is_shallow(value: Any, levels: int = _MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in items)


def is_gpu(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str) and _is_shallow(value)


def _is_list_of(value: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _is_shape(value: Any) -> bool:
    return _is_list_of(value, lambda extent: isinstance(extent, int))


def _is_outline(value: Any) -> bool:
    match value:
        case {"precision": str() | None, "shapes": dict(shapes), "nodes": dict(nodes), **others}:
            are_shapes = all(_is_list_of(each, _is_shape) for each in shapes.values())
            return not others and are_shapes and all(map(is_texts, nodes.values()))
    return False


def is_options(value: Any) -> bool:
    if not isinstance(value, dict) or ("outline" in value and not _is_outline(value["outline"])):
        return False
    return isinstance(value.get("shapes", {}), dict) and _is_shallow(value)


def is_definition(value: Any) -> bool:
    return value is None or isinstance(value, dict)


def is_integers_by_name(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, int) for item in value.values())


def is_texts(value: Any) -> bool:
    return _is_list_of(value, lambda item: isinstance(item, str))


class CheckedJson(TypeDecorator[Any]):
    impl = JSON
    cache_ok = True

    def __init__(self, column: str, is_right: Callable[[Any], bool]) -> None:
        super().__init__()
        self.column = column
        self.is_right = is_right

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        if not self.is_right(value):
            raise DamagedValueError(self.column)
        return value


@lru_cache(maxsize=1 << 14)
def _are_knobs(text: str) -> bool:
    knobs = parse(text)
    if isinstance(knobs, dict) and isinstance(knobs.get("instruction"), str):
        del knobs["instruction"]
    return is_integers_by_name(knobs)


class KnobsText(TypeDecorator[str]):
    """It stays text, since a candidate's hash is that of the text."""

    impl = Text
    cache_ok = True

    def process_result_value(self, value: Any, dialect: Dialect) -> str:
        if not isinstance(value, str) or not _are_knobs(value):
            raise DamagedValueError("trials.knobs")
        return value
