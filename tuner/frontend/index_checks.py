"""Finds the indices that a call may get wrong. As in ONNX Runtime, such a call is an error."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.graph import IndexCheck
from tuner.frontend.nodes import label_of
from tuner.frontend.site import Site

_GATHERS = "Gather", "GatherElements", "GatherND"
_RESHAPES = "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"
_KEEP_EVERY_VALUE = *_RESHAPES, "Expand", "Tile", "Transpose"


def _extents(site: Site) -> list[int]:
    """Of the table's axes that are indexed. Several go with the last axis of the indices."""
    shape = site.shape(site.input(0))
    if site.node.op_type != "GatherND":
        return [shape[site.attributes.get("axis", 0)]]
    return shape[site.attributes.get("batch_dims", 0) :][: site.shape(site.input(1))[-1]]


def _flag(site: Site, position: int, low: Array, high: Array) -> str:
    """A new tensor that holds 1 if any index is outside, else 0."""
    indices = site.input(position)
    # Under names of its own, since the node itself may be written out too.
    site = Site(helper.make_node("", [], [f"{site.fresh_name()}\0check"]), site.graph)
    indices = site.emit("Reshape", site.cast(indices, np.int64), [-1, high.size])
    is_low, is_high = site.emit("Less", indices, low), site.emit("Less", high, indices)
    # Floats reduce in registers, where integers would go through LDS.
    is_outside = site.cast(site.emit("Or", is_low, is_high), np.float32)
    return site.cast(site.emit("ReduceMax", is_outside), np.int32)


class IndexChecks:
    """Is shown every node in turn. In its checks, `buffer` is the name of an ONNX tensor."""

    def __init__(self, inputs: Iterable[str], constant: Callable[[str], Array | None]) -> None:
        """`constant` gives the value of a tensor that depends on no input."""
        self._constant = constant
        self._same_as = {name: name for name in inputs}
        """For a tensor that holds just the values of an input, that input."""
        self._sources = {name: frozenset([name]) for name in self._same_as}
        self._found: dict[object, IndexCheck] = {}

    @property
    def found(self) -> list[IndexCheck]:
        return list(self._found.values())

    def _follow(self, site: Site) -> None:
        node = site.node
        sources = frozenset[str]().union(*(self._sources.get(name, ()) for name in node.input))
        if sources and node.op_type not in ("Shape", "Size"):
            self._sources |= dict.fromkeys(node.output, sources)
        if site.input(0) in self._same_as:
            wide_integers = onnx.TensorProto.INT32, onnx.TensorProto.INT64
            keeps_values = node.op_type in _KEEP_EVERY_VALUE or (
                node.op_type == "Cast"
                and site.attributes.get("to") in wide_integers
                and site.dtype(site.input(0)).kind in "iu"
            )
            if keeps_values:
                self._same_as[node.output[0]] = self._same_as[site.input(0)]

    def see(self, site: Site) -> None:
        self._follow(site)
        if site.node.op_type in _GATHERS and site.rank(site.input(0)) is not None:
            extents = np.array(_extents(site))
            self.require(site, 1, -extents, extents - 1)

    def _limit_input(self, check: IndexCheck) -> None:
        """One check serves all uses of an input, and is named after the shortest table."""
        both = self._found.get(check.buffer, check), check
        low, high = max(each.low for each in both), min(each.high for each in both)
        shortest = min(both, key=lambda each: each.extent)
        self._found[check.buffer] = replace(shortest, low=low, high=high)

    def require(self, site: Site, position: int, low: Any, high: Any) -> None:
        """That an input of the node lies in low..high, both included."""
        indices, layer = site.input(position), label_of(site.node)
        if site.is_empty(indices):
            return
        low, high = np.atleast_1d(low), np.atleast_1d(high)
        extent = int(high.min()) + 1
        if (values := self._constant(indices)) is not None:
            values = np.atleast_1d(values)
            if (outside := values[(values < low) | (values > high)]).size:
                raise InputError(f"{layer} has the index {outside.flat[0]}, outside its table")
        elif indices in self._same_as and high.min() == high.max():
            name = self._same_as[indices]
            self._limit_input(IndexCheck(name, int(low[0]), extent - 1, (name,), layer, extent))
        elif (key := (indices, *low.tolist(), *high.tolist())) not in self._found:
            sources = tuple(sorted(self._sources.get(indices, ())))
            flag = _flag(site, position, low, high)
            self._found[key] = IndexCheck(flag, 0, 0, sources, layer, extent)
