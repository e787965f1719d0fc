"""Names a task for the people who read its table."""

from strategies.tasks.index import volume
from strategies.tasks.task import Contraction, LoopNest
from tuner.frontend.fusion import Fused


def task_name(fused: Fused, body: Contraction | LoopNest) -> str:
    """For instance conv3x3_56x56_64to64_add_relu."""
    in_order = sorted(fused.operators, key=lambda tensor: tensor.serial)
    operators = list(dict.fromkeys(t.operator for t in in_order if t.operator != "output"))
    if isinstance(body, LoopNest):
        shape = "x".join(str(axis.extent) for axis in body.axes if axis.extent > 1) or "1"
        return "_".join([*(operators[-3:] or ["copy"]), shape])
    head, sides = fused.operators[0].operator, [axis.extent for axis in body.rows]
    groups = volume(body.batch)
    shape = "x".join(map(str, sides[1:] if sides[0] == 1 < len(sides) else sides))
    parts = [head, shape, f"{body.depth[-1].extent}to{body.column.extent}"]
    if groups > 1:
        parts.append(f"g{groups}")
    return "_".join(parts + [name for name in operators if name != head][-2:])
