"""Moves a light element-wise kernel into the operand of the one product that reads it.

That is the batch norm and ReLU before a 1x1 convolution, in DenseNet or a pre-activation ResNet.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from strategies.tasks.expression import Lookup, Op, Reduce
from strategies.tasks.index import Axis, substitute, volume
from strategies.tasks.node import Node
from tuner.frontend.fusion import Fused
from tuner.frontend.tensors import Read

LIGHT_OPERATIONS = {"add", "sub", "mul", "max", "min"}
MAX_OPERATIONS = 4
MAX_COLUMNS = 512
"""Each tile of columns computes the operand anew."""


def _varying_reads(value: Node) -> list[Read]:
    return [read for read in value.find(Read) if read.tensor.data is None]


def _is_light(kernel: Fused) -> bool:
    value = kernel.value
    if kernel.product or any(isinstance(node, Reduce | Lookup) for node in value.walk()):
        return False
    operations = [op.name for op in value.find(Op)]
    return (
        len(_varying_reads(value)) == 1
        and len(operations) <= MAX_OPERATIONS
        and LIGHT_OPERATIONS.issuperset(operations)
        and all(read.kind == "float32" and read.stays_inside for read in value.find(Read))
    )


def _operand_through(producer: Fused, reader: Fused) -> Node | None:
    """The reader's left operand with the producer computed in it, if that loads no worse."""
    product, tensor = reader.product, producer.output
    assert product is not None
    assert isinstance(product.left, Read)
    is_read_once = volume(product.left.find(Axis)) <= tensor.size
    if not is_read_once or product.column.extent > MAX_COLUMNS or _varying_reads(product.right):
        return None
    point = dict(zip(tensor.axes, product.left.coordinates, strict=True))
    operand = substitute(producer.value, point)
    (source,) = _varying_reads(operand)
    is_contiguous = source.position_in_buffer.step(product.depth[-1]) == 1
    # A load that is masked off reads its buffer's first element, which must not be in flux.
    writes_beside_it = source.tensor.place.buffer is reader.output.place.buffer
    return operand if is_contiguous and not writes_beside_it else None


def with_prologues(kernels: Sequence[Fused]) -> list[Fused]:
    reads = Counter(read.tensor for kernel in kernels for read in kernel.reads)
    light = {
        kernel.output: kernel
        for kernel in kernels
        if reads[kernel.output] == 1 and not kernel.output.must_reach_memory and _is_light(kernel)
    }
    absorbed = set()
    for reader in kernels:
        if not reader.product or not isinstance(reader.product.left, Read):
            continue
        producer = light.get(reader.product.left.tensor)
        if producer and (operand := _operand_through(producer, reader)):
            reader.product = replace(reader.product, left=operand)
            absorbed.add(producer)
    return [kernel for kernel in kernels if kernel not in absorbed]
