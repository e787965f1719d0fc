"""Einsum, as transposes, sums and matmuls of two operands at a time."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

from tuner.frontend.site import Site

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
_ELLIPSIS = "..."


@dataclass(frozen=True)
class _Operand:
    name: str
    labels: list[str]
    """One for each axis: a letter, or a number for an axis within an ellipsis."""


def _labels(term: str, hidden: int) -> list[str]:
    """An ellipsis stands for `hidden` axes. They are numbered from the last, as they broadcast."""
    head, ellipsis, tail = term.partition(_ELLIPSIS)
    numbers = [str(number) for number in range(hidden, 0, -1)] if ellipsis else []
    return [*head, *numbers, *tail]


def _parsed(site: Site) -> tuple[list[_Operand], list[str]]:
    """The operands, and the labels of the result."""
    equation = site.text("equation", "").replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    fault = site.fault(f"the equation {equation!r} does not fit its inputs")
    if len(terms) != len(site.node.input) or not all(
        re.fullmatch(_TERM, t) for t in (*terms, right)
    ):
        raise fault
    operands = []
    for term, name in zip(terms, site.node.input, strict=True):
        rank = len(site.shape(name))
        operands.append(_Operand(name, _labels(term, rank - len(term.replace(_ELLIPSIS, "")))))
        if len(operands[-1].labels) != rank:
            raise fault
    counts = Counter(label for operand in operands for label in operand.labels)
    if not arrow:
        right = _ELLIPSIS + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    result = _labels(right, sum(label.isdigit() for label in counts))
    if len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise fault
    return operands, result


class _Einsum:
    def __init__(self, site: Site, operands: Sequence[_Operand]) -> None:
        self.site = site
        self.extents: dict[str, int] = {}
        for operand in operands:
            for label, extent in zip(operand.labels, site.shape(operand.name), strict=True):
                known = self.extents.get(label, 1)
                if 1 not in (known, extent) and known != extent:
                    raise site.fault(f"its axis {label!r} is both {known} and {extent} long")
                self.extents[label] = known if extent == 1 else extent

    def shape(self, labels: Collection[str]) -> list[int]:
        return [self.extents[label] for label in labels]

    def size(self, labels: Collection[str]) -> int:
        return math.prod(self.shape(labels))

    def in_order(self, operand: _Operand, labels: Sequence[str]) -> str:
        return self.site.transpose(operand.name, *map(operand.labels.index, labels))

    def without_unit_axes(self, operand: _Operand) -> _Operand:
        """An operand is the same all along an axis that it broadcasts, as if it lacked that."""
        sides = zip(operand.labels, self.site.shape(operand.name), strict=True)
        labels = [label for label, extent in sides if extent != 1]
        return _Operand(self.site.reshape(operand.name, self.shape(labels)), labels)

    def diagonal(self, operand: _Operand) -> _Operand:
        """With each label once."""
        site, labels = self.site, operand.labels
        for first, second in combinations(range(len(labels)), 2):
            if labels[first] == labels[second]:
                others = [n for n in range(len(labels)) if n not in (first, second)]
                rest, side = [labels[n] for n in others], self.extents[labels[first]]
                moved = site.transpose(operand.name, *others, first, second)
                squares = site.reshape(moved, [*self.shape(rest), side**2])
                taken = site.slice(squares, -1, 0, side**2, step=side + 1)
                return self.diagonal(_Operand(taken, [*rest, labels[first]]))
        return operand

    def summed(self, operand: _Operand, needed: Collection[str]) -> _Operand:
        axes = [n for n, label in enumerate(operand.labels) if label not in needed]
        if not axes:
            return operand
        total = self.site.reduce("ReduceSum", operand.name, axes, keepdims=0)
        return _Operand(total, [label for label in operand.labels if label in needed])

    def product(self, left: _Operand, right: _Operand, needed: Collection[str]) -> _Operand:
        site = self.site
        batch = [x for x in left.labels if x in right.labels and x in needed]
        depth = [x for x in left.labels if x in right.labels and x not in needed]
        rows = [x for x in left.labels if x not in right.labels]
        columns = [x for x in right.labels if x not in left.labels]

        def matrices(operand: _Operand, down: list[str], across: list[str]) -> str:
            moved = self.in_order(operand, batch + down + across)
            return site.reshape(moved, [*self.shape(batch), self.size(down), self.size(across)])

        factors = matrices(left, rows, depth), matrices(right, depth, columns)
        result = site.emit("MatMul" if depth else "Mul", *factors)
        labels = batch + rows + columns
        return _Operand(site.reshape(result, self.shape(labels)), labels)

    def contracted(self, operands: list[_Operand], result: list[str]) -> _Operand:
        """The pair with the smallest product goes first."""

        def needed_after(*used: int) -> set[str]:
            others = (operand for n, operand in enumerate(operands) if n not in used)
            return set(result).union(*(operand.labels for operand in others))

        def size_of_product(pair: tuple[int, int]) -> int:
            return self.size({x for n in pair for x in operands[n].labels} & needed_after(*pair))

        operands = [self.summed(operand, needed_after(n)) for n, operand in enumerate(operands)]
        while len(operands) > 1:
            first, second = min(combinations(range(len(operands)), 2), key=size_of_product)
            left, right = operands[first], operands[second]
            if result and result[-1] not in right.labels:
                # The result's last axis is best among the columns.
                left, right = right, left
            operands[first] = self.product(left, right, needed_after(first, second))
            del operands[second]
        return operands[0]


def einsum(site: Site) -> None:
    operands, result = _parsed(site)
    work = _Einsum(site, operands)
    if 0 in work.extents.values():
        raise site.refusal("an empty input")
    whole = work.contracted([work.diagonal(work.without_unit_axes(x)) for x in operands], result)
    ordered = work.in_order(whole, [label for label in result if label in whole.labels])
    site.finish(site.reshape(ordered, work.shape(result)))
