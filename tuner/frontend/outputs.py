"""Has the step that computes a model's output store it too, so that nothing copies it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from strategies.tasks.expression import FALSE, TRUE, Load, both
from strategies.tasks.index import substitute
from strategies.tasks.task import OUTPUT, Buffer, LoopNest, Store
from tuner.frontend.graph import Step
from tuner.frontend.inversion import inverse_of

_Result = tuple[Store, Buffer, str]
"""A store, the task's buffer for it, and the graph's."""


def _results(step: Step) -> list[_Result]:
    pairs = zip(step.task.body.stores, step.task.outputs, strict=True)
    return [(store, buffer, step.buffers[buffer.name]) for store, buffer in pairs]


def _with_results(step: Step, results: list[_Result]) -> Step:
    names = [OUTPUT, *(f"{OUTPUT}{number}" for number in range(1, len(results)))]
    stores, outputs, buffers = [], [], dict(step.reads)
    for name, (store, buffer, target) in zip(names, results, strict=True):
        stores.append(replace(store, buffer=name))
        outputs.append(replace(buffer, name=name))
        buffers[name] = target
    task = replace(step.task, body=step.task.body.with_stores(stores), outputs=tuple(outputs))
    return replace(step, task=task, buffers=buffers)


def _copied(step: Step) -> Load | None:
    """What the step loads, if it only moves elements from one buffer to another."""
    nest = step.task.body
    if not isinstance(nest, LoopNest) or len(nest.stores) != 1 or not step.reads:
        return None
    (value,) = nest.values
    is_plain = isinstance(value, Load) and value.guard == TRUE and len(step.task.inputs) == 1
    return value if is_plain and isinstance(value, Load) else None


def without_output_copies(steps: list[Step], outputs: Collection[str]) -> list[Step]:
    """`outputs` are the buffers that the model returns."""
    results = {number: _results(step) for number, step in enumerate(steps)}
    writers = defaultdict(list)
    for number, step in enumerate(steps):
        for written in step.outputs:
            writers[written].append(number)
        if step.outputs[0] not in outputs or (load := _copied(step)) is None:
            continue
        source, inverse = step.buffers[load.buffer], inverse_of(load.index, step.task.body.axes)
        if inverse is None or not writers[source]:
            continue
        ((copy, buffer, target),) = results.pop(number)
        for writer in writers[source]:
            store = next(store for store, _, name in results[writer] if name == source)
            point, is_wanted = inverse.at(store.index)
            if (guard := both(store.guard, is_wanted)) != FALSE:
                direct = replace(copy, index=substitute(copy.index, point), value=store.value)
                results[writer].append((direct.only_if(guard), buffer, target))
    if len(results) == len(steps):
        return steps
    kept, needed = [], set(outputs)
    for number in reversed(results):
        if wanted := [result for result in results[number] if result[2] in needed]:
            kept.append(_with_results(steps[number], wanted))
            needed.update(steps[number].reads.values())
    return kept[::-1]
