"""What a model computes in float64 from its inputs, kernels compute in fp32.

The yardstick keeps the model's float64, so a model that needs those digits fails its check.
"""

import numpy as np
import onnx
from onnx import TensorProto

from tuner.frontend.site import Site
from tuner.frontend.source import retype_node


class Doubles:
    """Is shown every node that does not fold."""

    def __init__(self) -> None:
        self._narrowed: set[str] = set()
        """The tensors that are float64 in the model."""

    def _is_double(self, site: Site, name: str) -> bool:
        return name in self._narrowed or site.is_one_of(name, "float64")

    def _follow(self, site: Site) -> None:
        node = site.node
        if not any(self._is_double(site, name) for name in node.input):
            return
        if node.op_type not in ("Cast", "CastLike"):
            self._narrowed.update(name for name in node.output if site.is_one_of(name, "float32"))
        elif self._is_double(site, site.input(1)):
            self._narrowed.update(node.output)
        elif site.dtype(node.output[0]).kind in "iu":
            # Made-up inputs would not show that large whole numbers come out changed.
            raise site.refusal("float64 to an integer type, which needs more digits than fp32 has")

    def in_fp32(self, site: Site) -> onnx.NodeProto | None:
        """The node to take its place; None if it neither reads nor gives float64."""
        self._follow(site)
        doubles = [name for name in site.node.output if site.is_one_of(name, "float64")]
        constants = [name for name in site.node.input if site.is_one_of(name, "float64")]
        node = onnx.NodeProto()
        if not doubles and not constants:
            return None
        node.CopyFrom(site.node)
        retype_node(node, [TensorProto.DOUBLE], TensorProto.FLOAT)
        # Under names of its own, since the node may then be written out too.
        own = Site(onnx.NodeProto(output=[f"{site.fresh_name()}\0double"]), site.graph)
        for position, name in enumerate(site.node.input):
            if name in constants:
                node.input[position] = own.literal(np.asarray(site.graph.value(name), np.float32))
        self._narrowed.update(doubles)
        return None if node == site.node else node
