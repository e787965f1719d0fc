"""Chooses among a bundle's variants, of which there is one for each set of input shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from gfxtune_runtime.errors import InputError
from gfxtune_runtime.manifest import Manifest


class _HasManifest(Protocol):
    manifest: Manifest


_Variant = TypeVar("_Variant", bound=_HasManifest)


class Variants(Generic[_Variant]):
    def __init__(self, variants: Sequence[_Variant]) -> None:
        self._all = variants
        self._first = variants[0].manifest
        self._by_shapes = {
            tuple(tuple(each.manifest.buffers[name].shape) for name in self._first.inputs): each
            for each in variants
        }

    def __iter__(self) -> Iterator[_Variant]:
        return iter(self._all)

    def taking(self, inputs: Mapping[str, Any]) -> _Variant:
        """The one for these inputs. A sole one is left to say itself what is wrong with them."""
        if len(self._all) == 1:
            return self._all[0]
        self._first.check_names(inputs)
        names = self._first.inputs
        shapes = tuple(tuple(getattr(inputs[name], "shape", ())) for name in names)
        if shapes not in self._by_shapes:
            known = " or ".join(", ".join(map(str, each)) for each in self._by_shapes)
            given = ", ".join(map(str, shapes))
            raise InputError(
                f"the bundle takes {', '.join(names)} as {known}, but was given {given}"
            )
        return self._by_shapes[shapes]
