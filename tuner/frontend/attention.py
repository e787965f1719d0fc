"""Finds matmul, softmax, matmul among the steps, and makes one task of them."""

from collections import Counter
from dataclasses import replace

from strategies.tasks.expression import Const, Load, Reduce, apply, cast
from strategies.tasks.index import Index, ravel, substitute, volume
from strategies.tasks.task import OUTPUT, Attention, Contraction, LoopNest, SafeAttention, Task
from tuner.frontend.graph import Step

MAX_HEAD_SIZE = 160
"""Larger heads do not fit in LDS, and stay three tasks."""


def _attention_for(task: Task, length: int) -> type[Attention] | None:
    """Which kind, if the task is a softmax over rows of that length of its one input."""
    nest = task.body
    if not isinstance(nest, LoopNest) or len(task.inputs) != 1 or len(nest.columns) != 1:
        return None
    reductions, position = nest.value.find(Reduce), ravel((*nest.rows, *nest.columns))
    if len(reductions) != 2 or any(len(r.axes) != 1 for r in reductions) or nest.store != position:
        return None
    logit = Load(task.inputs[0].name, position, task.inputs[0].dtype)
    for_max, for_sum = (substitute(logit, {nest.columns[0]: r.axes[0].index}) for r in reductions)
    largest = Reduce("max", reductions[0].axes, for_max)
    total = Reduce("add", reductions[1].axes, apply("exp", apply("sub", for_sum, largest)))
    softmax = apply("div", apply("exp", apply("sub", logit, largest)), total)
    # This is how TVM writes the condition of a Where.
    is_nan = apply("lt", Index(), cast(apply("isnan", softmax), "int64"))
    safe = apply("select", is_nan, Const(0), softmax)
    kinds = {softmax: Attention, safe: SafeAttention}
    return kinds.get(nest.value) if nest.columns[0].extent == length else None


def _joined(scores: Step, softmax: Step, mix: Step) -> Step | None:
    first, second = scores.task.body, mix.task.body
    if not isinstance(first, Contraction) or not isinstance(second, Contraction):
        return None
    if (
        first.store != ravel((*first.batch, *first.rows, first.column))
        or second.left
        != Load(
            second.left.buffer,
            ravel((*second.batch, *second.rows, *second.depth)),
            second.left.dtype,
        )
        or first.sizes[:3] != (*second.sizes[:2], second.sizes[3])
        or (kind := _attention_for(softmax.task, first.column.extent)) is None
        or max(volume(first.depth), second.column.extent) > MAX_HEAD_SIZE
        or any(
            load.buffer == second.left.buffer
            for load in (second.right, *second.epilogue.find(Load))
        )
    ):
        return None
    names = {b.name: f"m{b.name}" for b in mix.task.inputs}
    body = kind(first, second.with_loads(lambda load: replace(load, buffer=names[load.buffer])))
    added = [buffer for buffer in mix.task.inputs if buffer.name != second.left.buffer]
    inputs = (*scores.task.inputs, *(replace(buffer, name=names[buffer.name]) for buffer in added))
    name = "attention_{}x{}x{}x{}".format(*first.sizes)
    buffers = {names[b.name]: mix.buffers[b.name] for b in added if not b.constant}
    return Step(
        Task(body, inputs, mix.task.output, name),
        scores.buffers | buffers | {OUTPUT: mix.buffers[OUTPUT]},
        scores.constants | {names[name]: make for name, make in mix.constants.items()},
    )


def fuse_attention(steps: list[Step], results: set[str]) -> list[Step]:
    """`results` are the buffers that the model returns."""
    producers = {step.buffers[OUTPUT]: step for step in steps}
    mentions = Counter(buffer for step in steps for buffer in step.buffers.values())

    def sole_producer(step: Step | None) -> Step | None:
        """What makes the step's first input, if nothing else needs that."""
        buffer = step.buffers.get(step.task.inputs[0].name) if step and step.task.inputs else None
        return (
            producers.get(buffer)
            if buffer and mentions[buffer] == 2 and buffer not in results
            else None
        )

    fused = dict(producers)
    for mix in steps:
        softmax = sole_producer(mix)
        scores = sole_producer(softmax)
        is_free = scores is not None and fused.get(scores.buffers[OUTPUT]) is scores
        if softmax and scores and is_free and (joined := _joined(scores, softmax, mix)):
            del fused[scores.buffers[OUTPUT]], fused[softmax.buffers[OUTPUT]]
            fused[mix.buffers[OUTPUT]] = joined
    return list(fused.values())
