"""A thin layer over TVM's IR builder that speaks in `Index` arithmetic.

Barriers, shuffles and a few functions are calls to `gfx_*`, which the compiler defines for
each vendor, so one kernel serves them all.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from hwparams.dtypes import DTYPES
from hwparams.matrix import MatrixInstruction
from strategies.interface import Footprint, Kernel
from strategies.tasks.dtypes import bytes_of, count_in
from strategies.tasks.expression import Load
from strategies.tasks.index import Atom, Axis, Clamp, Index, Quotient, Remainder, Xor, as_index
from strategies.tasks.node import Node
from strategies.tasks.task import Buffer

Value = Any
"""A TIR expression."""
Remembered = TypeVar("Remembered")
WORD = "uint32"
"""The bits of one register, whichever elements they hold. No buffer has this type."""


def vector_type(dtype: str, width: int) -> str:
    """The TIR type of `width` elements as they lie in memory."""
    scalar = WORD if dtype == WORD else DTYPES[dtype].tir
    return f"{scalar}x{width}" if width > 1 else scalar


def pack(scalars: Sequence[Value]) -> Value:
    return tirx.Shuffle(scalars, list(range(len(scalars)))) if len(scalars) > 1 else scalars[0]


def unpack(vector: Value, width: int) -> list[Value]:
    return [tirx.Shuffle([vector], [lane]) for lane in range(width)] if width > 1 else [vector]


def splat(scalar: Value, width: int) -> Value:
    return tirx.Broadcast(scalar, width) if width > 1 else scalar


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return tirx.call_llvm_pure_intrin(c.ty, "llvm.fmuladd", a, b, c)


def _divide(dividend: Value, largest: int, divisor: int) -> Value:
    """A small dividend needs only a 32-bit product, which GPUs compute four times as fast."""
    if divisor.bit_count() == 1:
        return dividend >> (divisor.bit_length() - 1)
    for shift in range(32):
        factor = -(-(1 << shift) // divisor)
        if (factor * divisor - (1 << shift)) * largest < 1 << shift and factor * largest < 1 << 32:
            return dividend * tirx.const(factor, "uint32") >> shift
    return tirx.Div(dividend, tirx.const(divisor, "uint32"))


def _byte_offset(index: Index, dtype: str) -> Index:
    if (in_a_byte := count_in(1, dtype)) > 1:
        return index // int(in_a_byte)
    return index * int(bytes_of(1, dtype))


@dataclass(frozen=True)
class Lds:
    """A typed window into the workgroup's LDS.

    There is one allocation, because TVM turns the pointer into a global one when two shared
    buffers share storage.
    """

    dtype: str
    byte_offset: Index


class KernelBuilder:
    """Builds one kernel with a one-dimensional grid; `build_kernel` makes one."""

    def __init__(
        self, stack: ExitStack, buffers: Mapping[str, Buffer], shape: tuple[int, int, int]
    ) -> None:
        workgroups, self.threads, lds_bytes = shape
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._axes = 0
        self.instruction: MatrixInstruction | None = None
        self.written: set[str] = set()
        self._unrolled: set[Node] = set()
        self.buffers = buffers
        self._buffers = {
            name: T.arg(name, T.buffer((buffer.size,), vector_type(buffer.dtype, 1), layout=None))
            for name, buffer in buffers.items()
        }
        self.workgroup, self.thread = (
            self._axis(name, extent, stack.enter_context(T.launch_thread(tag, extent)))
            for name, tag, extent in (
                ("workgroup", "blockIdx.x", workgroups),
                ("thread", "threadIdx.x", self.threads),
            )
        )
        self._differ_by_thread = set(self.thread.children)
        if lds_bytes:
            self._lds = T.alloc_buffer((lds_bytes,), "uint8", scope="shared", align=16, layout=None)
            IRBuilder.name("lds", self._lds)

    def _axis(self, name: str, extent: int, variable: Value) -> Index:
        self._axes += 1
        axis = Axis(f"{name}.{self._axes}", int(extent))
        self._scopes[-1][axis] = IRBuilder.name(name, variable)
        return axis.index

    def once(self, key: Hashable, emit: Callable[[], Remembered]) -> Remembered:
        """What `emit` gave for `key` in this or an enclosing scope, emitting it if need be."""
        for scope in self._scopes:
            if key in scope:
                return cast(Remembered, scope[key])
        self._scopes[-1][key] = value = emit()
        return value

    def bind(self, value: Value) -> Value:
        return T.Bind(value)

    def bind_opaque(self, value: Value) -> Value:
        """TVM's simplifier goes through a bound value again at each use, which for a deep one can
        take minutes. It stops at a register."""
        held = self.registers("opaque", 1, str(value.ty.dtype))
        held[0] = value
        return self.bind(held[0])

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What `once` remembers inside is forgotten at the end."""
        self._scopes.append({})
        yield
        self._scopes.pop()

    @contextmanager
    def loop(self, name: str, extent: int, unrolled: bool = False) -> Iterator[Index]:
        if extent == 1:
            yield Index()
            return
        with (T.unroll if unrolled else T.serial)(int(extent)) as variable, self.scope():
            index = self._axis(name, extent, variable)
            if unrolled:
                self._unrolled.update(index.children)
            yield index

    @contextmanager
    def loop_between(self, name: str, first: Value, end: Value, most: int) -> Iterator[Index]:
        """A loop whose bounds are known only at run time, and lie in 0..most."""
        with T.serial(first, end) as variable, self.scope():
            yield self._axis(name, most, variable)

    @contextmanager
    def when(self, condition: Value | None) -> Iterator[None]:
        """Statements that run only if `condition` holds; None always holds."""
        if condition is None:
            yield
            return
        with T.If(condition), T.Then(), self.scope():
            yield

    def below(self, index: Index, extent: int) -> Value | None:
        """The condition 0 <= index < extent."""
        if index.low >= 0 and index.high < extent:
            return None
        return tirx.LT(self._unsigned(index), tirx.const(int(extent), "uint32"))

    def known(self, name: str, value: Value, extent: int) -> Index:
        """An int32 that the caller knows to lie in [0, extent), and all threads agree on."""
        return self._axis(name, extent, T.Bind(value))

    def known_below(self, name: str, index: Index, extent: int) -> Index:
        """`index`, where a condition around the code keeps it in [0, extent)."""
        if not index.terms:
            return index
        bounded = self.known(name, self.integer(index), extent)
        if not self.is_uniform(index):
            self._differ_by_thread.update(bounded.children)
        return bounded

    def agreed(self, value: Value) -> Value:
        """An int32 that all threads have alike, where the compiler could not tell that."""
        return self.bind(tirx.call_extern("int32", "gfx_agreed", value))

    def is_uniform(self, tree: Node) -> bool:
        """Whether all threads of the workgroup are sure to give it the same value."""
        return not tree.find(Load) and self._differ_by_thread.isdisjoint(tree.find(Axis))

    def integer(self, index: Index | int) -> Value:
        """A part that is never negative, plus one that is constant once loops are unrolled.

        The compiler relies on this form to make the constant an instruction's immediate.
        """
        index = as_index(index)
        varying = Index(tuple(term for term in index.terms if not self._is_static(term[0])))
        varying -= varying.low
        static = index - varying
        fixed = sum(self._terms(static), tirx.IntImm("int32", static.offset))
        return self.once(varying, lambda: self._sum(varying)) + fixed if varying.terms else fixed

    def _is_static(self, atom: Atom) -> bool:
        return atom in self._unrolled or (
            isinstance(atom, Quotient | Remainder | Clamp)
            and all(self._is_static(inner) for inner, _ in atom.operand.terms)
        )

    def _terms(self, index: Index) -> list[Value]:
        return [self._atom(atom) * step for atom, step in index.terms]

    def _sum(self, index: Index) -> Value:
        return T.Bind(sum(self._terms(index), tirx.IntImm("int32", index.offset)))

    def _unsigned(self, index: Index) -> Value:
        # TVM fails on a cast of what may be negative, and on reinterpreting a literal zero.
        return tirx.reinterpret("uint32", T.Bind(self.integer(index)))

    def _atom(self, atom: Atom) -> Value:
        def emit() -> Value:
            if isinstance(atom, Xor):
                return T.Bind(self.integer(atom.first) ^ self.integer(atom.second))
            assert isinstance(atom, Quotient | Remainder | Clamp), f"{atom} has no value here"
            operand, constant = self._unsigned(atom.operand), tirx.const(atom.constant, "uint32")
            if isinstance(atom, Clamp):
                result = tirx.Min(operand, constant - 1)
            else:
                result = _divide(operand, atom.operand.high, atom.constant)
                if isinstance(atom, Remainder):
                    is_mask = atom.constant.bit_count() == 1
                    result = operand & (constant - 1) if is_mask else operand - result * constant
            return T.Bind(tirx.reinterpret("int32", result))

        return self.once(atom, emit)

    def _span(self, start: Value, width: int) -> list[Value]:
        return [tirx.Ramp(start, 1, int(width)) if width > 1 else start]

    def lds_address(self, window: Lds, index: Index, width: int) -> Value:
        """In bytes, of a vector of `width` elements."""
        size_bytes = bytes_of(width, window.dtype)
        start = window.byte_offset + _byte_offset(index, window.dtype)
        assert start.is_multiple_of(size_bytes), "the compiler takes vectors to be aligned"
        return self.integer(start)

    def _lds_span(self, window: Lds, index: Index, width: int) -> list[Value]:
        return self._span(self.lds_address(window, index, width), bytes_of(width, window.dtype))

    def pointer(self, buffer: str) -> Value:
        return self._buffers[buffer].data

    def load(self, buffer: str, start: Value, width: int) -> Value:
        """Elements as stored, from an aligned `start`."""
        return tirx.BufferLoad(self._buffers[buffer], self._span(start, width))

    def store(self, buffer: str, start: Value, vector: Value, width: int) -> None:
        self.written.add(buffer)
        T.buffer_store(self._buffers[buffer], vector, self._span(start, width))

    def load_lds(self, window: Lds, index: Index, width: int) -> Value:
        raw = tirx.BufferLoad(self._lds, self._lds_span(window, index, width))
        return T.Bind(tirx.reinterpret(vector_type(window.dtype, width), raw))

    def store_lds(self, window: Lds, index: Index, vector: Value, width: int) -> None:
        raw = tirx.reinterpret(vector_type("uint8", bytes_of(width, window.dtype)), vector)
        T.buffer_store(self._lds, raw, self._lds_span(window, index, width))

    def call(self, function: str, *arguments: Value) -> None:
        """Calls one of the compiler's functions for its effect."""
        T.evaluate(tirx.call_extern("int32", function, *arguments))

    def barrier(self) -> None:
        """Waits for the workgroup, and for its LDS accesses so far."""
        self.call("gfx_barrier")

    def wait_for_loads_to_lds(self) -> None:
        """Each thread must, between such a load and the next barrier."""
        self.call("gfx_wait_for_loads_to_lds")

    def keep_order(self) -> None:
        """AMD's scheduler moves no instruction across this point. Left alone, it puts a load next
        to its use."""
        self.call("gfx_keep_order")

    def keep_loads_ahead(self) -> None:
        """The loads so far are issued before any later read of LDS, also on the bench. There it
        costs an instruction, and every lane of a wave must come here."""
        self.call("gfx_keep_loads_ahead")

    def use(self, instruction: MatrixInstruction) -> None:
        """Says what `gfx_matrix` stands for."""
        self.instruction = instruction

    def zeroed(self, name: str, count: int, width: int, dtype: str = "float32") -> "Registers":
        """`count` vectors of `width` zeros."""
        registers = self.registers(name, count, vector_type(dtype, width))
        registers.fill(splat(tirx.const(0, DTYPES[dtype].tir), width))
        return registers

    def registers(self, name: str, count: int, dtype: str) -> "Registers":
        buffer = T.alloc_buffer((int(count),), dtype, scope="local", layout=None)
        return Registers(self, IRBuilder.name(name, buffer))


@dataclass(frozen=True)
class Registers:
    """A thread's private array. Its indices must be constants once loops are unrolled."""

    kernel: KernelBuilder
    buffer: Any

    def __getitem__(self, index: Index | int) -> Value:
        return tirx.BufferLoad(self.buffer, [self.kernel.integer(index)])

    def __setitem__(self, index: Index | int, value: Value) -> None:
        T.buffer_store(self.buffer, value, [self.kernel.integer(index)])

    def lane(self, index: Index | int, lane: int) -> Value:
        return tirx.Shuffle([self[index]], [int(lane)])

    def fill(self, value: Value) -> None:
        with self.kernel.loop("register", int(self.buffer.shape[0]), unrolled=True) as index:
            self[index] = value


def build_kernel(
    name: str,
    buffers: Mapping[str, Buffer],
    emit: Callable[[KernelBuilder], None],
    need: Footprint,
) -> Kernel:
    """The launch is that of the footprint, so what was validated is what is built."""
    shape = int(need.workgroups), int(need.threads), int(need.lds_bytes)
    with IRBuilder() as builder, T.prim_func(s_tir=True), ExitStack() as stack:
        T.func_name(name)
        emit(kernel := KernelBuilder(stack, buffers, shape))
    return Kernel(name, builder.get(), tuple(sorted(kernel.written)), *shape, kernel.instruction)
