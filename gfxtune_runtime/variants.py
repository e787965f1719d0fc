"""A loaded bundle of several sets of input shapes."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from gfxtune_runtime.errors import InputError
from gfxtune_runtime.manifest import Manifest


class Model(Protocol):
    """A loaded bundle of one set of input shapes."""

    manifest: Manifest

    def __call__(self, /, **inputs: Any) -> dict[str, Any]: ...

    def check_previous_call(self) -> None:
        """Raises the error of a call that returned before its indices were checked."""

    def close(self) -> None: ...


class Variants:
    """Called like one model; the inputs' shapes choose which runs."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models, self.manifest = models, models[0].manifest
        self._by_shapes = {
            tuple(tuple(model.manifest.buffers[n].shape) for n in self.manifest.inputs): model
            for model in models
        }

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        for model in self.models:
            model.check_previous_call()
        self.manifest.check_names(inputs)
        shapes = tuple(tuple(getattr(inputs[name], "shape", ())) for name in self.manifest.inputs)
        if shapes not in self._by_shapes:
            known = " or ".join(", ".join(map(str, each)) for each in self._by_shapes)
            names, given = ", ".join(self.manifest.inputs), ", ".join(map(str, shapes))
            raise InputError(f"the bundle takes {names} as {known}, but was given {given}")
        return self._by_shapes[shapes](**inputs)

    def close(self) -> None:
        with ExitStack() as all_of_them:
            for model in self.models:
                all_of_them.callback(model.close)
