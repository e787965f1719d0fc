"""Cheaper forms of GELU, in each of the ways that models write it.

Near zero, erf and tanh need a series of their own to keep their digits. Once 1 is added they do
not, and on the negative side the sum is even closer without the subtraction.
"""

from strategies.tasks.expression import Const, Op, apply
from strategies.tasks.node import Node


def _one_plus(function: Node) -> Node | None:
    match function:
        case Op("tanh", (x,)):
            return apply("mul", apply("sigmoid", apply("mul", x, Const(2))), Const(2))
        case Op("erf", (Op("div", (x, Const(divisor))),)) if 1 <= divisor <= 2:
            # By the root of 2. A division takes ten instructions, for a last bit that erf lacks.
            return apply("one_plus_erf", apply("mul", x, Const(1 / divisor)))
        case Op("erf", (x,)):
            return apply("one_plus_erf", x)
    return None


def cheaper(op: Op) -> Op:
    """An operation with the same value up to rounding; `op` itself if none is known."""
    if op.name != "add":
        return op
    for first, second in (op.args, op.args[::-1]):
        form: Node | None = None
        match first, second:
            case Const(1), function:
                form = _one_plus(function)
            case Const(0.5), Op("mul", (function, Const(0.5))):
                form = (whole := _one_plus(function)) and apply("mul", whole, first)
        if isinstance(form, Op):
            return form
    return op
