"""Checks and times candidates on a GPU. A kernel may take the process down: use a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import median

import numpy as np

from gfxtune_runtime.driver import DriverError
from gfxtune_runtime.stream import ALIGNMENT, Stream, Work, in_order
from hwparams.dtypes import DTYPES
from hwparams.occupancy import round_up
from strategies.interface import PackedWeight
from strategies.tasks.dtypes import Array
from strategies.tasks.task import Buffer, Task
from tuner.checking.problems import POISON, Problems, pack_weight
from tuner.compiler.binary import Compiled
from tuner.errors import TrialError
from tuner.measure.devices import Device

REPEATS = 8
"""Launches a sample. Each has its own copy of the weights, as in a model."""
LONG_KERNEL_US = 100
FIRST_SAMPLES, CONFIRMING_SAMPLES = 3, 15
CONTENDER = 1.04
"""A first reading within this factor of the best is not trusted, but taken again."""
_MARGIN_BYTES = 4096
_STAGING_BYTES = 16 << 20


@dataclass(frozen=True)
class Eviction:
    """A kernel that reads `size` bytes, to leave the cache as cold as the rest of a model does."""

    compiled: Compiled
    size: int


def loaded(stream: Stream, compiled: Compiled) -> Callable[[dict[str, int]], list[Work]]:
    """A new copy of the code, as a function from its buffers' addresses to its launches."""
    functions = [
        (kernel, stream.load(kernel.code, kernel.resources.kernel, kernel.dynamic_lds_bytes))
        for kernel in compiled.kernels
    ]
    return lambda addresses: [
        stream.launcher(
            function, k.workgroups, k.threads, k.dynamic_lds_bytes, [addresses[n] for n in k.args]
        )
        for k, function in functions
    ]


class Bench:
    def __init__(
        self, device: Device, eviction: Eviction | None, tasks: Mapping[Task, int]
    ) -> None:
        self.stream = stream = device.open()
        self.staging = stream.pinned(_STAGING_BYTES)
        self.evict: list[Work] = []
        if eviction:
            scratch = {
                name: stream.allocate(eviction.size) for name in eviction.compiled.kernels[0].args
            }
            self.evict = loaded(stream, eviction.compiled)(scratch)
        self.overhead_us: float | None = None
        self.device, self.uses, self.problems = device, tasks, Problems(list(tasks))
        self.room_bytes = stream.free_bytes() // 3
        self._start_cache()

    def _start_cache(self) -> None:
        self.cache, self.cached_bytes = self.device.open(), 0
        self.resident: dict[tuple[Task, object], list[int]] = {}
        self.scratch: dict[str, tuple[int, int]] = {}
        self.results = self.cache.pinned(0)

    def _allocate(self, size: int) -> int:
        self.cached_bytes += size
        return self.cache.allocate(size)

    def _upload(self, array: Array, copies: int) -> list[int]:
        stride = round_up(array.nbytes, ALIGNMENT)
        first, stream = self._allocate(stride * copies), self.stream
        stream.put(first, array, self.staging)
        addresses = [first + copy * stride for copy in range(copies)]
        for address in addresses[1:]:
            stream.driver.call("copy", address, first, array.nbytes, stream.handle)
        return addresses

    def _poisoned(self, name: str, size: int) -> int:
        """Memory full of NaNs, with a margin at both ends."""
        size += 2 * _MARGIN_BYTES
        if self.scratch.get(name, (0, 0))[1] < size:
            self.scratch[name] = self._allocate(size), size
        address = self.scratch[name][0]
        self.stream.driver.call("fill", address, POISON, size, self.stream.handle)
        return address + _MARGIN_BYTES

    def _addresses(
        self, task: Task, weights: Sequence[PackedWeight], compiled: Compiled, repeats: int
    ) -> list[dict[str, int]]:
        if self.cached_bytes > self.room_bytes:
            self.cache.close()
            self._start_cache()
        inputs, packed = self.problems[task].inputs, {w.buffer.name: w for w in weights}
        copies = {
            b.name: [self._poisoned(b.name, b.bytes)] for b in (*task.outputs, *compiled.workspaces)
        }
        for name in {name for kernel in compiled.kernels for name in kernel.args} - set(copies):
            key = task, packed.get(name, name)
            if key not in self.resident:
                array = pack_weight(packed[name], inputs) if name in packed else inputs[name]
                constant = name in packed or task.buffers[name].constant
                self.resident[key] = self._upload(array, repeats + 1 if constant else 1)
            copies[name] = self.resident[key]
        return [{name: a[n % len(a)] for name, a in copies.items()} for n in range(repeats + 1)]

    def _check(self, task: Task, output: Buffer, address: int) -> None:
        size = output.bytes + 2 * _MARGIN_BYTES
        if self.results.size < size:
            self.results = self.cache.pinned(size)
        self.stream.download(self.results[:size], address - _MARGIN_BYTES)()
        self.stream.wait()
        before, result, after = np.split(self.results[:size], [_MARGIN_BYTES, size - _MARGIN_BYTES])
        if (before != POISON).any() or (after != POISON).any():
            raise TrialError("out-of-bounds", "a kernel wrote outside its output")
        self.problems[task].check(output.name, result.view(DTYPES[output.dtype].numpy))

    def _calibrate(self, launch: list[Work]) -> float:
        """What the events and the start of a graph add to a sample, however long it is."""
        stream = self.stream
        one, many = stream.graph(launch), stream.graph(launch * (REPEATS + 1))
        short, long = (median(stream.time_us(work, many, 31)) for work in (one, many))
        return float(np.clip(short - (long - short) / REPEATS, 0, short / 2))

    def measure(
        self,
        task: Task,
        weights: Sequence[PackedWeight],
        compiled: Compiled,
        expected_us: float,
        best_us: float,
    ) -> float:
        repeats = REPEATS if expected_us < LONG_KERNEL_US else 2
        first, *others = self._addresses(task, weights, compiled, repeats)
        stream = self.stream
        with stream.scope():
            warm_up = loaded(stream, compiled)(first)
            in_order(warm_up)()
            for output in task.outputs:
                self._check(task, output, first[output.name])
            if self.overhead_us is None:
                self.overhead_us = self._calibrate(warm_up)
            # Equal layers share their code, so in the model only the first finds it cold.
            copies = [loaded(stream, compiled) for _ in range(0, repeats, self.uses[task])]
            timed = stream.graph(
                [step for code, each in zip(cycle(copies), others) for step in code(each)]
            )
            # The warm-up brings the activations back, as if the layer before had just made them.
            lead_in = stream.graph([*self.evict, *warm_up]) if self.evict else timed
            overhead_us = self.overhead_us

            def latency_us(samples: int) -> float:
                sample_us = median(stream.time_us(timed, lead_in, samples + 1)[1:])
                return max(sample_us - overhead_us, sample_us / 2) / repeats

            reading = latency_us(FIRST_SAMPLES)
            return latency_us(CONFIRMING_SAMPLES) if reading < best_us * CONTENDER else reading


_benches: list[Bench] = []


def open_bench(device: Device, eviction: Eviction | None, tasks: Mapping[Task, int]) -> None:
    """Once in a worker, before `measure`."""
    _benches.append(Bench(device, eviction, tasks))


def measure(
    task: Task,
    weights: Sequence[PackedWeight],
    compiled: Compiled,
    expected_us: float,
    best_us: float,
) -> float:
    """The candidate's latency in µs; TrialError if its result is wrong or the device objects."""
    try:
        return _benches[-1].measure(task, weights, compiled, expected_us, best_us)
    except DriverError as error:
        raise TrialError("device-error", str(error)) from error
