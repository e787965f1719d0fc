"""An If whose condition follows from constants and shapes is the branch that it takes."""

import onnx
from onnx import helper

from tuner.frontend.nodes import graphs_in, names_defined_in, with_inner_nodes
from tuner.frontend.site import Site


def _rename(branch: onnx.GraphProto, names: dict[str, str]) -> None:
    nodes = list(with_inner_nodes(branch.node))
    for node in nodes:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
    for graph in (branch, *(graph for node in nodes for graph in graphs_in(node))):
        for value in (*graph.input, *graph.output, *graph.initializer):
            value.name = names.get(value.name, value.name)


def chosen_branch(site: Site) -> onnx.GraphProto:
    """A copy whose nodes give the If's outputs. Its other tensors get names of their own, since
    the branches of two Ifs may use the same."""
    is_true = site.whole_number(0, "a condition")
    branch = onnx.GraphProto()
    branch.CopyFrom(site.attributes["then_branch" if is_true else "else_branch"])
    _rename(branch, {name: site.fresh_name() for name in sorted(names_defined_in(branch))})
    for result, out in zip(branch.output, site.node.output, strict=True):
        branch.node.append(helper.make_node("Identity", [result.name], [out]))
    return branch
