"""Turns fused kernels into tasks, named so that equal ones come out equal."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from strategies.tasks.dtypes import Array
from strategies.tasks.expression import Load, Lookup, Reduce
from strategies.tasks.index import Axis, Index, ravel, substitute, volume
from strategies.tasks.node import Node
from strategies.tasks.task import OUTPUT, Buffer, Contraction, LoopNest, Store, Task
from tuner.frontend.attention import fuse_attention
from tuner.frontend.concatenation import assemble
from tuner.frontend.constants import tabulate, to_loads
from tuner.frontend.fusion import Fused, fuse, reachable
from tuner.frontend.graph import Graph, Origin, Port, Step, with_distinct_names
from tuner.frontend.limits import require_addressable
from tuner.frontend.naming import task_name
from tuner.frontend.outputs import without_output_copies
from tuner.frontend.prologues import with_prologues
from tuner.frontend.tensors import Read, Tensor


class _Extractor:
    """Gives one kernel's axes and buffers names that depend on nothing around it."""

    def __init__(self, fused: Fused, buffer_name: Callable[[Tensor], str]) -> None:
        """`buffer_name` gives the graph's name for the buffer of a tensor."""
        self.fused, self.buffer_name = fused, buffer_name
        product = fused.product
        summed = [axis for reduction in fused.value.find(Reduce) for axis in reduction.axes]
        # Constants are laid out in this order, slowest axis first.
        order = [*summed, *fused.axes]
        if product:
            order = [*product.depth, *product.rows, *product.batch, product.column]
        self.names = {a: Axis(f"a{n}", a.extent) for n, a in enumerate(dict.fromkeys(order))}
        self.inputs: dict[object, Buffer] = {}
        self.buffers = {OUTPUT: buffer_name(fused.output.place.buffer)}
        self.constants: dict[str, Callable[[], Array]] = {}

    def _input(self, key: object, dtype: str, size: int, constant: bool) -> str:
        return self.inputs.setdefault(
            key, Buffer(f"x{len(self.inputs)}", dtype, size, constant)
        ).name

    def _load(self, read: Read) -> Load:
        tensor = read.tensor
        if tensor.data is None:
            whole = tensor.place.buffer
            name = self._input(whole, whole.dtype, whole.size, constant=False)
            self.buffers[name] = self.buffer_name(whole)
            return Load(name, read.position_in_buffer, whole.dtype)
        axes = [axis for axis in self.names if axis in read.find(Axis)]
        if read.stays_inside and not read.find(Lookup) and volume(axes) <= tensor.size:
            name = self._input(read, tensor.dtype, volume(axes), constant=True)
            self.constants[name] = partial(tabulate, read, axes, tensor.dtype)
            return Load(name, ravel(axes), tensor.dtype)
        name = self._input(tensor, tensor.dtype, tensor.size, constant=True)
        self.constants[name] = tensor.data.ravel
        return Load(name, read.position, tensor.dtype)

    def _axes(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(self.names[axis] for axis in axes)

    def _renamed(self, tree: Node) -> Node:
        tree = substitute(tree, {old: new.index for old, new in self.names.items()})
        return tree.transform(
            lambda n: replace(n, axes=self._axes(n.axes)) if isinstance(n, Reduce) else n
        )

    def _expression(self, value: Node) -> Node:
        return self._renamed(to_loads(value, self._load))

    def _stores(self, output: Buffer) -> tuple[Store]:
        index = self._expression(self.fused.output.position_in_buffer(self.fused.coordinates))
        assert isinstance(index, Index)
        return (Store(output.name, index, output.dtype, self._expression(self.fused.value)),)

    def _body(self, output: Buffer) -> Contraction | LoopNest:
        product = self.fused.product
        if product is None:
            return LoopNest(self._axes(self.fused.axes), self._stores(output))
        return Contraction(
            batch=self._axes(product.batch),
            rows=self._axes(product.rows),
            column=self.names[product.column],
            depth=self._axes(product.depth),
            left=self._expression(product.left),
            right=self._expression(product.right),
            stores=self._stores(output),
        )

    def step(self) -> Step:
        whole = self.fused.output.place.buffer
        output = Buffer(OUTPUT, whole.dtype, whole.size)
        body = self._body(output)
        task = Task(body, tuple(self.inputs.values()), (output,), task_name(self.fused, body))
        return Step(task, self.buffers, self.constants, _origin(self.fused))


def _origin(fused: Fused) -> Origin:
    """That of the last operator, with the layer and the type of the product if there is one."""
    in_order = sorted(fused.operators, key=lambda tensor: tensor.serial)
    origins = [tensor.origin for tensor in in_order if tensor.origin]
    if not origins:
        return Origin(
            fused.output.name or repr(fused.output), fused.output.operator, "float32", "float32"
        )
    main = origins[0] if fused.product else origins[-1]
    return replace(origins[-1], layer=main.layer, product_dtype=main.dtype)


def _kernels(outputs: list[Tensor]) -> list[Fused]:
    tensors = reachable(outputs)
    kernels = fuse(tensors)
    assembled = assemble(tensors, kernels)
    return with_prologues(fuse(tensors, assembled) if assembled else kernels)


def extract(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """Each output is a row-major copy of a result, with a name."""
    names: dict[Tensor, str] = {}

    def buffer_name(tensor: Tensor) -> str:
        return names.setdefault(tensor, f"t{len(names)}")

    def ports(tensors: list[Tensor]) -> dict[str, Port]:
        return {str(t.name): Port(buffer_name(t), t.dtype, t.shape) for t in tensors}

    steps = [_Extractor(fused, buffer_name).step() for fused in _kernels(outputs)]
    results = {buffer_name(tensor) for tensor in outputs}
    steps = without_output_copies(fuse_attention(steps, results), results)
    for step in {step.task: step for step in steps}.values():
        require_addressable(step.task, step.origin.tensor)
    return Graph(ports(inputs), ports(outputs), with_distinct_names(steps))
