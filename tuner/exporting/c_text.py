"""Writes Python's values as C, such that no text can become code."""

import string
from collections.abc import Sequence

_PLAIN = frozenset((string.ascii_letters + string.digits + " !#$%&'()+,-./:;<=>@[]^_{|}~").encode())
"""Without the question mark, which starts a trigraph."""


def literal(text: str) -> str:
    """An octal escape ends after three digits, whereas a hexadecimal one would swallow more."""
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in encoded) + '"'


def braces(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def commented_braces(**fields: object) -> str:
    """A field a line, beside its name. C++17 has no designated initialisers."""
    lines = [f"    {value}, /* {name} */" for name, value in fields.items()]
    return "\n    ".join(["{", *lines, "}"])


class Arrays:
    """Collects the definitions of constant arrays."""

    def __init__(self) -> None:
        self.definitions: list[str] = []

    def define(self, element_type: str, name: str, elements: Sequence[object]) -> str:
        """A pointer to it. C has no empty arrays, so that may be NULL."""
        if not elements:
            return "NULL"
        lines = "".join(f"    {element},\n" for element in elements)
        self.definitions.append(f"static const {element_type} {name}[] = {{\n{lines}}};\n")
        return name
