"""Tasks as JSON, so that a log can describe them without holding anything that runs."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from strategies.tasks import expression, index, task

_RECORDS = {
    name: value
    for module in (expression, index, task)
    for name, value in vars(module).items()
    if isinstance(value, type) and is_dataclass(value)
}


def to_json(value: Any) -> Any:
    if is_dataclass(value):
        return {type(value).__name__: [to_json(getattr(value, f.name)) for f in fields(value)]}
    if isinstance(value, float):
        return {"float": [repr(value)]}  # JSON has no infinity
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def _with_stores(body: Any, output: task.Buffer) -> Any:
    """A body as 0.2.0 wrote it, with one value and the position that it is stored at."""
    ((name, parts),) = body.items()
    if name.endswith("Attention"):
        scores, mix = (_with_stores(part, output) for part in parts)
        return getattr(task, name)(replace(scores, dtype=mix.dtype), mix)
    *others, value, position = map(from_json, parts)
    stores = (task.Store(output.name, position, output.dtype, value),)
    if name == "LoopNest":
        return task.LoopNest(others[0], stores)
    return task.Contraction(*others, dtype=others[-1].dtype, stores=stores)  # type: ignore[misc]


def from_json(data: Any) -> Any:
    if isinstance(data, dict):
        ((name, values),) = data.items()
        if name == "Task" and isinstance(output := from_json(values[2]), task.Buffer):
            body, inputs, _, label = values
            return task.Task(_with_stores(body, output), from_json(inputs), (output,), label)
        return (float if name == "float" else _RECORDS[name])(*map(from_json, values))
    return tuple(map(from_json, data)) if isinstance(data, list) else data
