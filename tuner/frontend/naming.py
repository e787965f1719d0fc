"""Names a task for the people who read its table, as in conv3x3_56x56_64to64_add_relu.

A name has words and sizes. Each fused operator gives a word. Where an exporter or the importer has
written a familiar layer out as several operators, their words become that layer's one word.
"""

import re

from strategies.tasks.expression import Lookup
from strategies.tasks.index import volume
from strategies.tasks.task import Contraction, LoopNest
from tuner.frontend.fusion import Fused
from tuner.frontend.tensors import Tensor, reads_of

_WORDS_OF_A_NEST = 3
_WORDS_OF_AN_EPILOGUE = 2

_NODE_WORDS = {
    "Clip": "clip",
    "Gather": "gather",
    "GatherElements": "gather",
    "GatherND": "gather",
    "Gelu": "gelu",
    "GroupNormalization": "group_norm",
    "InstanceNormalization": "instance_norm",
    "LayerNormalization": "layer_norm",
    "RMSNormalization": "rms_norm",
    "Resize": "resize",
    "RotaryEmbedding": "rope",
}
"""For all operators that come from a node of that type."""

_SQUARE = "(power|multiply) "
_SCALED_BY_ROOT = "add (sqrt (divide|reciprocal)|rsqrt) ((cast )*multiply ){0,2}"
_BY_ERF = "(multiply )?(divide|multiply) erf "
_BY_TANH = "(multiply |power ){2,4}add multiply tanh "
_WRITTEN_OUT = {
    "layer_norm": f"(mean )*(subtract )+{_SQUARE}(mean )+{_SCALED_BY_ROOT}(add )?",
    "rms_norm": f"({_SQUARE})?(mean )+{_SCALED_BY_ROOT}",
    "softmax": "max subtract exp sum divide ",
    "gelu": f"({_BY_ERF}|{_BY_TANH})(multiply )?add (multiply ){{1,2}}",
    "silu": "sigmoid silu ",
    "rope": "(multiply negative concatenate|negative concatenate multiply) multiply add ",
}
"""Patterns over the words in the model's order, each followed by a space."""

_LAYER_WORDS = {*_NODE_WORDS.values(), *_WRITTEN_OUT, "embedding"}


def _looks_up_rows_of_weights(tensor: Tensor) -> bool:
    return any(
        read.tensor.data is not None
        and len(read.coordinates) == 2
        and read.coordinates[0].find(Lookup)
        for read in reads_of(tensor.value)
    )


def _multiplies_by_own_sigmoid(tensor: Tensor) -> bool:
    factors = {read.tensor for read in reads_of(tensor.value)}
    sigmoids = [factor for factor in factors if factor.operator == "sigmoid"]
    gated = {read.tensor for sigmoid in sigmoids for read in reads_of(sigmoid.value)}
    return tensor.operator == "multiply" and bool(gated & factors)


def _words(fused: Fused) -> list[str]:
    """Each once, in the model's order."""
    tensors = sorted(fused.operators, key=lambda tensor: tensor.serial)
    embeddings = {tensor.origin for tensor in tensors if _looks_up_rows_of_weights(tensor)}

    def word(tensor: Tensor) -> str:
        if _multiplies_by_own_sigmoid(tensor):
            return "silu"
        node_type = tensor.origin.layer.partition(" ")[0] if tensor.origin else ""
        if node_type == "Gather" and tensor.origin in embeddings:
            return "embedding"
        return _NODE_WORDS.get(node_type, tensor.operator)

    text = "".join(f"{word(tensor)} " for tensor in tensors if tensor.operator != "output")
    for layer, pattern in _WRITTEN_OUT.items():
        text = re.sub(rf"\b{pattern}", f"{layer} ", text)
    # A norm's statistics may be tasks of their own.
    if fused.output.operator in ("mean", "variance"):
        text += fused.output.operator
    return list(dict.fromkeys(text.split()))


def _most_telling(words: list[str], count: int) -> list[str]:
    """Those of familiar layers, then the last ones. They stay in order."""
    chosen = sorted(words, key=lambda word: word in _LAYER_WORDS)[-count:]
    return [word for word in words if word in chosen]


def task_name(fused: Fused, body: Contraction | LoopNest) -> str:
    words = _words(fused)
    if isinstance(body, LoopNest):
        shape = "x".join(str(axis.extent) for axis in body.axes if axis.extent > 1) or "1"
        return "_".join([*(_most_telling(words, _WORDS_OF_A_NEST) or ["copy"]), shape])
    head = fused.operators[0].operator
    sides = [axis.extent for axis in body.rows]
    shape = "x".join(map(str, sides[1:] if sides[0] == 1 < len(sides) else sides))
    parts = [head, shape, f"{body.depth[-1].extent}to{body.column.extent}"]
    if (groups := volume(body.batch)) > 1:
        parts.append(f"g{groups}")
    epilogue = [word for word in words if word != head]
    return "_".join(parts + _most_telling(epilogue, _WORDS_OF_AN_EPILOGUE))


def _sizes_in(name: str) -> str | None:
    found = re.search(r"_\d+(x\d+)*(_\d+to\d+)?", name)
    return found[0] if found else None


def could_have_been_named(name: str, earlier: str) -> bool:
    """Whether an earlier release may have called the task of this name `earlier`. Familiar
    layers used to be named by the operators that they are written out in, with the same sizes."""
    has_layer_word = any(f"_{word}_" in f"_{name}_" for word in _LAYER_WORDS)
    return name == earlier or (has_layer_word and _sizes_in(name) == _sizes_in(earlier))
