"""Reads the TIR that TVM gives for an operator, and makes a tensor of each of its blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from hwparams.dtypes import DTYPES
from strategies.tasks.expression import Const, Lookup, Reduce, apply, cast, within
from strategies.tasks.index import Index, as_index
from strategies.tasks.node import Node
from strategies.tasks.reference import FUNCTIONS
from tuner.frontend.builder import GraphBuilder
from tuner.frontend.tensors import Tensor, fresh_axes


class UnsupportedError(Exception):
    """The operator's TIR is not a loop nest that we can schedule."""


_BINARY = ("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max", "And", "Or")
_COMPARISONS = {"LT": "lt", "LE": "le", "GT": "lt", "GE": "le", "EQ": "eq", "NE": "ne"}
_CALLS = {"if_then_else": "select", "fabs": "abs", "nearbyint": "round", "fmod": "mod"}
_LOGICAL = {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "ne", "BitwiseNot": "not"}


def checked_dtype(dtype: Any) -> str:
    if str(dtype) not in DTYPES:
        raise UnsupportedError(f"the type {dtype}")
    return str(dtype)


def _kind_of_literal(literal: Any) -> str:
    """A literal may have a type that no buffer can, such as float64."""
    if isinstance(literal, tirx.FloatImm):
        return "float32"
    return "bool" if str(literal.ty.dtype) == "bool" else "int64"


def _index_arithmetic(name: str, a: Index, b: Index) -> Node | None:
    """Keeps what it can in the form whose range and strides are known."""
    if name in ("add", "sub"):
        return a + b if name == "add" else a - b
    if name == "mul" and not (a.terms and b.terms):
        return a * b.offset if not b.terms else b * a.offset
    if name in ("lt", "le"):
        gap = b - a - (name == "lt")
        return within(gap, max(gap.high, 0) + 1)
    if name == "eq":
        return within(a - b, 1)
    if not b.terms and b.offset > 0 and (a.low >= 0 or name.startswith("floor")):
        if name in ("div", "floordiv"):
            return a // b.offset
        if name in ("mod", "floormod"):
            return a % b.offset
    if name in ("min", "max") and ((a - b).low >= 0 or (a - b).high <= 0):
        return a if ((a - b).low >= 0) == (name == "max") else b
    return None


def _binary(name: str, a: Node, b: Node) -> Node:
    exact = _index_arithmetic(name, a, b) if isinstance(a, Index) and isinstance(b, Index) else None
    return apply(name, a, b) if exact is None else exact


def _blocks(statement: Any) -> Iterator[Any]:
    if isinstance(statement, tirx.SeqStmt):
        for inner in statement.seq:
            yield from _blocks(inner)
    elif isinstance(statement, tirx.For):
        yield from _blocks(statement.body)
    elif not isinstance(statement, s_tir.SBlockRealize):
        raise UnsupportedError("an algorithm that is not a loop nest")
    elif isinstance(statement.block.body, tirx.BufferStore):
        yield statement.block
    else:
        yield from _blocks(statement.block.body)


class _Reader:
    def __init__(self, builder: GraphBuilder, operator: str) -> None:
        self.builder, self.operator = builder, operator
        self.tensors: dict[Any, Tensor] = {}
        self.variables: dict[Any, Index] = {}

    def block(self, block: Any) -> None:
        store, variables = block.body, [iterator.var for iterator in block.iter_vars]
        extents = [iterator.dom.extent for iterator in block.iter_vars]
        if not all(isinstance(extent, tirx.IntImm) for extent in extents):
            raise UnsupportedError("a loop whose length varies")
        loops = dict(zip(variables, fresh_axes([int(extent) for extent in extents]), strict=True))
        self.variables = {variable: axis.index for variable, axis in loops.items()}
        shape = tuple(int(extent) for extent in store.buffer.shape)
        axes = tuple(loops.pop(index, fresh_axes([1])[0]) for index in store.indices)
        if tuple(axis.extent for axis in axes) != shape or store.buffer in self.tensors:
            raise UnsupportedError("scattered writes")
        if block.init is None:
            value = self.value(store.value)
        else:
            combine = type(store.value).__name__.lower()
            if combine not in ("add", "mul", "max", "min"):
                raise UnsupportedError(f"a reduction by {combine}")
            value = Reduce(combine, tuple(loops.values()), self.value(store.value.b))
        dtype = checked_dtype(store.buffer.dtype)
        self.tensors[store.buffer] = self.builder.define(axes, value, self.operator, dtype)

    def value(self, expr: Any) -> Node:
        name = type(expr).__name__
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            kind = _kind_of_literal(expr)
            is_index = kind == "int64" and abs(expr.value) < 2**30
            return as_index(expr.value) if is_index else Const(expr.value, kind)
        if isinstance(expr, tvm.ir.TensorLoad):
            return self.read(self.tensors[expr.source], expr.indices)
        if name == "Var" and expr in self.variables:
            return self.variables[expr]
        if name in _BINARY:
            return _binary(name.lower(), self.value(expr.a), self.value(expr.b))
        if name in _COMPARISONS:
            a, b = (expr.b, expr.a) if name.startswith("G") else (expr.a, expr.b)
            return _binary(_COMPARISONS[name], self.value(a), self.value(b))
        if name == "Not" or (name in _LOGICAL and str(expr.ty.dtype) == "bool"):
            operands = [expr.a] if name.endswith("Not") else [expr.a, expr.b]
            return apply(_LOGICAL.get(name, "not"), *map(self.value, operands))
        if name == "Select":
            parts = expr.condition, expr.true_value, expr.false_value
            return apply("select", *map(self.value, parts))
        if name == "Cast":
            operand, dtype = self.value(expr.value), checked_dtype(expr.ty.dtype)
            is_index = isinstance(operand, Index) and dtype == "int32"
            return operand if is_index else cast(operand, dtype)
        if name == "Call":
            name = expr.op.name.rpartition(".")[2]
            if _CALLS.get(name, name) in FUNCTIONS:
                return apply(_CALLS.get(name, name), *map(self.value, expr.args))
        raise UnsupportedError(f"the function {name}")

    def read(self, tensor: Tensor, indices: Sequence[Any]) -> Node:
        values = zip(map(self.value, indices), tensor.shape, strict=True)
        return tensor.read([v if isinstance(v, Index) else Lookup(v, n).index for v, n in values])


def read_operator(
    builder: GraphBuilder, function: Any, inputs: Sequence[Tensor], operator: str
) -> list[Tensor]:
    """The outputs of a PrimFunc."""
    reader, parameters = _Reader(builder, operator), list(function.params)
    reader.tensors.update(zip(parameters, inputs, strict=False))
    for block in _blocks(function.body):
        reader.block(block)
    return [reader.tensors[parameter] for parameter in parameters[len(inputs) :]]
