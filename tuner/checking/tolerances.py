"""How far each kind of result may be off. `gfxtune_runtime.comparison` applies them."""

from collections.abc import Iterable, Mapping

TASK_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""By the type that a task multiplies in."""
MODEL_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 6e-2}
"""Between the graph that ships and the user's model."""
SELF_CHECK_TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
"""Between two runs of a whole model, which in 16 bits each round in their own way."""
SENSITIVE_SHARE = 1 / 4
"""Of the results of a model that 16 bits do not suit as it stands, so many may differ between two
runs on seeded inputs."""


def coarsest(tolerances: Mapping[str, float], dtypes: Iterable[str]) -> float:
    return max(tolerances.get(dtype, tolerances["float32"]) for dtype in ("float32", *dtypes))
