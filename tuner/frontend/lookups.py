"""Operators that read by index, written out as plain Gathers and comparisons."""

import math
from typing import Any

import numpy as np

from strategies.tasks.index import dense_strides
from tuner.frontend.site import Site, along


def from_the_start(site: Site, indices: str, extent: int) -> str:
    """A negative index counts from the end."""
    indices = site.cast(indices, np.int64)
    wrapped = site.emit("Add", indices, np.int64(extent))
    return site.emit("Where", site.emit("Less", indices, np.int64(0)), wrapped, indices)


def take(site: Site, table: str, places: str) -> str:
    """result[row, i, ...] = table[row, places[row, i], ...]. One row of places may serve all."""
    rows, length, *rest = site.shape(table)
    if rows > 1:
        places = site.emit("Add", places, along(0, 2, np.arange(rows) * length))
    return site.emit("Gather", site.reshape(table, [rows * length, *rest]), places)


def flat_places(site: Site, indices: str, extents: list[int], places: Any) -> Any:
    """The last axis of `indices` holds coordinates within `extents`. Gives their row-major
    positions, with `places` as a coordinate that goes before them."""
    last = len(site.shape(indices)) - 1
    for position, extent in enumerate(extents):
        coordinate = site.emit("Gather", indices, np.int64(position), axis=last)
        places = site.emit("Mul", places, np.int64(extent))
        places = site.emit("Add", places, from_the_start(site, coordinate, extent))
    return places


def gather_elements(site: Site) -> None:
    data, indices = site.node.input
    shape, axis = site.shape(data), site.attributes.get("axis", 0)
    strides, rank = dense_strides(shape), len(shape)
    places = site.emit("Mul", from_the_start(site, indices, shape[axis]), np.int64(strides[axis]))
    for other, extent in enumerate(site.shape(indices)):
        if other != axis % rank:
            places = site.emit(
                "Add", places, along(other, rank, np.arange(extent) * strides[other])
            )
    site.emit("Gather", site.emit("Reshape", data, [-1]), places, out=site.node.output[0])


def gather_slices(site: Site) -> None:
    data, indices = site.node.input
    shape, (*outer, depth) = site.shape(data), site.shape(indices)
    batch = site.attributes.get("batch_dims", 0)
    batches = np.arange(math.prod(shape[:batch])).reshape(
        shape[:batch] + [1] * (len(outer) - batch)
    )
    places = flat_places(site, indices, shape[batch : batch + depth], batches)
    slices = site.emit("Reshape", data, [-1, *shape[batch + depth :]])
    site.emit("Gather", slices, places, out=site.node.output[0])


def one_hot(site: Site) -> None:
    """An index outside the depth is no error: it turns nothing on."""
    indices, _, values = site.node.input
    depth = site.whole_number(1, "a depth")
    shape = site.shape(indices)
    axis = site.axis(site.attributes.get("axis", -1), len(shape) + 1)
    indices = site.reshape(from_the_start(site, indices, depth), [*shape[:axis], 1, *shape[axis:]])
    is_on = site.emit("Equal", indices, along(axis, len(shape) + 1, np.arange(depth)))
    off, on = site.split(values, 0, [1, 1])
    site.finish(site.emit("Where", is_on, on, off))
