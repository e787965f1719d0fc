"""Finds matmul, softmax, matmul among the steps, and makes one task of them."""

from collections import Counter
from dataclasses import replace

from strategies.tasks.expression import Const, Load, Reduce, apply, cast, find_in
from strategies.tasks.index import Index, ravel, substitute
from strategies.tasks.task import OUTPUT, Attention, Contraction, LoopNest, SafeAttention, Task
from tuner.frontend.graph import Step

MAX_HEAD_SIZE = 256
"""Larger heads do not fit in LDS, and stay three tasks."""


def _attention_for(task: Task, length: int) -> type[Attention] | None:
    """Which kind, if the task is a softmax over rows of that length of its one input."""
    nest = task.body
    if not isinstance(nest, LoopNest) or len(task.inputs) != 1 or len(nest.columns) != 1:
        return None
    (store,), reductions = nest.stores, nest.reductions
    position = ravel((*nest.rows, *nest.columns))
    if len(reductions) != 2 or any(len(r.axes) != 1 for r in reductions) or store.index != position:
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
    return kinds.get(store.value) if nest.columns[0].extent == length else None


def _probabilities(mix: Contraction) -> Load | None:
    """Its left operand, if that is a whole buffer in order, and nothing else reads that."""
    left = mix.left
    if not isinstance(left, Load):
        return None
    in_order = Load(left.buffer, ravel((*mix.batch, *mix.rows, *mix.depth)), left.dtype)
    others = {load.buffer for load in find_in((mix.right, *mix.values), Load)}
    return left if left == in_order and left.buffer not in others else None


def _joined(scores: Step, softmax: Step, mix: Step) -> Step | None:
    first, second = scores.task.body, mix.task.body
    if not isinstance(first, Contraction) or not isinstance(second, Contraction):
        return None
    batch, queries, keys, head_size = first.sizes
    if (
        first.stores[0].index != ravel(first.axes)
        or (probabilities := _probabilities(second)) is None
        or mix.buffers.get(probabilities.buffer) != softmax.outputs[0]
        or second.sizes != (batch, queries, second.column.extent, keys)
        or (kind := _attention_for(softmax.task, keys)) is None
        or max(head_size, second.column.extent) > MAX_HEAD_SIZE
    ):
        return None
    # Both tasks call their inputs x0, x1 and so on.
    names = {b.name: f"m{b.name}" for b in mix.task.inputs}
    renamed = second.transform(
        lambda node: replace(node, buffer=names[node.buffer]) if isinstance(node, Load) else node
    )
    added = [buffer for buffer in mix.task.inputs if buffer.name != probabilities.buffer]
    inputs = (*scores.task.inputs, *(replace(buffer, name=names[buffer.name]) for buffer in added))
    name = f"attention_{batch}x{queries}x{keys}x{head_size}"
    buffers = {names[b.name]: mix.buffers[b.name] for b in added if not b.constant}
    return Step(
        Task(kind(first, renamed), inputs, mix.task.outputs, name),
        scores.buffers | buffers | {OUTPUT: mix.buffers[OUTPUT]},
        scores.constants | {names[name]: make for name, make in mix.constants.items()},
        mix.origin,
    )


def fuse_attention(steps: list[Step], results: set[str]) -> list[Step]:
    """`results` are the buffers that the model returns."""
    producers = {step.outputs[0]: step for step in steps}
    mentions = Counter(buffer for step in steps for buffer in step.buffers.values())

    def sole_producer(step: Step | None) -> Step | None:
        """What makes the step's first input, if nothing else writes or needs that."""
        buffer = step.buffers.get(step.task.inputs[0].name) if step and step.task.inputs else None
        is_private = buffer and mentions[buffer] == 2 and buffer not in results
        return producers.get(buffer) if buffer and is_private else None

    fused = {step: step for step in steps}
    for mix in steps:
        softmax = sole_producer(mix)
        scores = sole_producer(softmax)
        is_free = scores is not None and fused.get(scores) is scores
        if softmax and scores and is_free and (joined := _joined(scores, softmax, mix)):
            del fused[scores], fused[softmax]
            fused[mix] = joined
    return list(fused.values())
