"""What ONNX nodes are called and what they depend on, also those with graphs inside them."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx

from tuner.errors import InputError

STANDARD_DOMAINS = "", "ai.onnx"
RUNTIME_DOMAIN = "com.microsoft"
"""That of ONNX Runtime's own operators."""
_GIVE_ONLY_SHAPES = "Shape", "Size"


def operator_of(node: onnx.NodeProto) -> str:
    """With its domain, unless that is the standard's."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def result_of(node: onnx.NodeProto) -> str:
    """The first output that it does not leave out."""
    return next(filter(None, node.output), "")


def label_of(node: onnx.NodeProto) -> str:
    """How a message names it."""
    if node.name:
        return f"{node.op_type} {node.name!r}"
    result = result_of(node).partition("\0")[0]
    return f"{node.op_type} at {result!r}"


def graphs_in(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The branches of an If, or the body of a loop."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def with_inner_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in graphs_in(node):
            yield from with_inner_nodes(graph.node)


def names_defined_in(graph: onnx.GraphProto) -> set[str]:
    given = {value.name for value in (*graph.input, *graph.initializer)}
    return given.union(*(node.output for node in graph.node)) - {""}


def names_read_by(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its inner graphs take from around them."""
    names = [name for name in node.input if name]
    for graph in graphs_in(node):
        own = names_defined_in(graph)
        read = [name for inner in graph.node for name in names_read_by(inner)]
        names += [name for name in (*read, *(v.name for v in graph.output)) if name not in own]
    return names


def depending_on(names: Iterable[str], nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """Those tensors, and all whose values follow from theirs. The nodes are in running order."""
    found = set(names)
    for node in nodes:
        if node.op_type not in _GIVE_ONLY_SHAPES and not found.isdisjoint(names_read_by(node)):
            found.update(filter(None, node.output))
    return found


def in_running_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Its nodes, in the file's order as far as that can run. Graph editors break it."""
    given = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    missing = [set(names_read_by(node)) - given for node in graph.node]
    waiting = defaultdict(list)
    for number, names in enumerate(missing):
        for name in names:
            waiting[name].append(number)
    ready = [number for number, names in enumerate(missing) if not names]
    nodes = []
    while ready:
        nodes.append(node := graph.node[heapq.heappop(ready)])
        for name in node.output:
            for number in waiting.pop(name, []):
                missing[number].remove(name)
                if not missing[number]:
                    heapq.heappush(ready, number)
    made = given.union(*(node.output for node in graph.node))
    if unmade := sorted({*waiting, *(value.name for value in graph.output)} - made):
        raise InputError(f"the model uses {', '.join(map(repr, unmade))}, which nothing gives")
    if waiting:
        raise InputError(f"the model has a cycle, which {min(waiting)!r} depends on")
    return nodes
