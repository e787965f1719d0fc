"""Keeps the server's paths out of what clients are told."""

import re
from collections.abc import Iterable
from pathlib import Path

_PART = r"/[^/\s'\"`:;,()]+"


class Redactor:
    """Shortens each path in a text to its last part.

    A slash alone does not make a path, since ONNX nodes have names such as /encoder/MatMul. A path
    begins with a folder at the root of this machine, or with one of the `folders`. Those are
    named because they may have spaces in them.
    """

    def __init__(self, folders: Iterable[Path]) -> None:
        beginnings = {str(path) for path in (*folders, *Path("/").glob("*"))} - {"/"}
        longest_first = sorted(beginnings, key=len, reverse=True)
        any_beginning = "|".join(map(re.escape, longest_first))
        self._paths = re.compile(rf"(?<![\w./])(?:{any_beginning})(?![\w.-])(?:{_PART})*")

    def __call__(self, text: str) -> str:
        return self._paths.sub(lambda path: Path(path[0]).name, text)
