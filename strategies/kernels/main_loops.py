"""The two forms of a contraction's main loop, which takes a workgroup through its steps.

In the phased one, a step writes LDS, waits at a barrier, starts later loads and multiplies. It
relies on other workgroups to keep the compute unit busy meanwhile. The interleaved one is for
tiles so large that there are none: it spreads the memory instructions among the matrix ones.

No load is behind a branch. AMD waits for loads by counting them, and there LLVM would wait for all.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from strategies.kernels.builder import WORD, KernelBuilder, Lds, Registers, Value, vector_type
from strategies.kernels.contraction import TiledContraction
from strategies.kernels.matrix_engine import MatrixEngine, Operand
from strategies.kernels.staging import Staging, StraightStaging
from strategies.tasks.expression import within
from strategies.tasks.index import Index, as_index
from strategies.tasks.node import Node

Action = Callable[[Index], None]
"""Emits something for the step with this number."""
Timetable = defaultdict[int, list[Action]]
"""What comes before the product at each position of a step."""


class MainLoop:
    """Call `start`, then `run`. Loads that are issued in between overlap with the first ones."""

    def __init__(
        self,
        tiled: TiledContraction,
        kernel: KernelBuilder,
        stagings: Sequence[Staging],
        starts: Sequence[Index],
        split: Index,
    ) -> None:
        self.tiled = tiled
        self.kernel = kernel
        self.stagings = stagings
        self.starts = starts
        self.split = split
        self.group, self.member = divmod(kernel.thread, tiled.engine.group_threads)

    def start(self) -> None:
        """Starts the first loads."""
        raise NotImplementedError

    def run(self, sums: Registers) -> None:
        raise NotImplementedError

    def _tile(self, side: int, step: Index) -> tuple[Index, Index]:
        """Where an operand's tile starts. Steps past the last have the last one's tile."""
        steps = int(self.tiled.steps)
        depth = (self.split * steps + step.clamp(steps)) * int(self.tiled.step_depth)
        return self.starts[side], depth

    def _exists(self, step: Index) -> Node:
        return within(step, self.tiled.steps)

    def _window(self, side: int, step: Index) -> Lds:
        start = step % self.tiled.pipeline.buffers * self.tiled.tile_bytes
        before = sum(staging.lds_bytes for staging in self.stagings[:side])
        return Lds(self.stagings[side].layout.dtype, start + before)


class PhasedLoop(MainLoop):
    def start(self) -> None:
        self.held = [
            [staging.allocate(self.kernel) for staging in self.stagings]
            for _ in range(self.tiled.pipeline.prefetch)
        ]
        for step, held in enumerate(self.held):
            self._fetch(held, as_index(step))

    def run(self, sums: Registers) -> None:
        ahead = len(self.held)
        laps, rest = divmod(self.tiled.steps, ahead)
        with self.kernel.loop("step", laps) as lap:
            for turn in range(ahead):
                self._step(lap * ahead + turn, self.held[turn], sums)
        for turn in range(rest):
            self._step(as_index(laps * ahead + turn), self.held[turn], sums)

    def _fetch(self, held: list[Registers], step: Index) -> None:
        for side, staging in enumerate(self.stagings):
            staging.fetch(held[side], *self._tile(side, step), self._exists(step))

    def _step(self, step: Index, held: list[Registers], sums: Registers) -> None:
        tiled = self.tiled
        if tiled.pipeline.buffers == 1 and tiled.steps > 1:
            self.kernel.barrier()
        tiles = [
            staging.commit(held[side], self._window(side, step), *self._tile(side, step))
            for side, staging in enumerate(self.stagings)
        ]
        self.kernel.barrier()
        later = step + tiled.pipeline.prefetch
        if later.low < tiled.steps:
            self._fetch(held, later)
        tiled.engine.multiply(sums, self.group, self.member, *tiles)


class InterleavedLoop(MainLoop):
    """A step is a row of products, and all else has a position in that row.

    Each operand is read from LDS `lead` products before its first use. So the barrier, after which
    a step's tiles may be read, stands that far before the step's start. Whatever has a negative
    position is emitted at the end of the step before, and for the first step ahead of the loop.

    Meanwhile the next step's tiles go to LDS. If they go through registers, each write is followed
    by the load for the step after. With a single buffer they must wait for a second barrier, so
    the reads are then hurried.
    """

    def start(self) -> None:
        assert isinstance(self.tiled.engine, MatrixEngine)
        self.engine = self.tiled.engine
        self.products = self.engine.products()
        self.lead = max(self.engine.slice_products // 4, 1)
        self.operands: dict[Operand, list[Value]] = {}
        self.turns = [
            (side, turn)
            for side, staging in enumerate(self.stagings)
            for turn in range(staging.turns)
        ]
        if not self.tiled.pipeline.straight:
            self.held = [staging.allocate(self.kernel) for staging in self.stagings]
        for side, turn in self.turns:
            self._load(side, turn, Index())

    def _load(self, side: int, turn: int, step: Index) -> None:
        staging, tile, exists = self.stagings[side], self._tile(side, step), self._exists(step)
        if isinstance(staging, StraightStaging):
            staging.send_turn(self.kernel, self._window(side, step), *tile, exists, turn)
        else:
            staging.fetch_turn(self.held[side], *tile, exists, turn)

    def _transfer(self, side: int, turn: int, step: Index) -> None:
        """Moves one vector a thread of the following step's tile towards LDS."""
        following = step + 1
        if self.tiled.pipeline.straight:
            self._load(side, turn, following)
            return
        window, tile = self._window(side, following), self._tile(side, following)
        self.stagings[side].commit_turn(self.held[side], window, *tile, turn)
        self._load(side, turn, following + 1)

    def _read(self, operand: Operand, step: Index) -> None:
        window = self._window(operand.side, step)
        self.operands[operand] = self.engine.read(
            self.kernel, window, self.group, self.member, operand
        )

    def _publish(self, step: Index) -> None:
        """After this, the step's tiles may be read."""
        if self.tiled.pipeline.straight:
            self.kernel.wait_for_loads_to_lds()
        self.kernel.barrier()

    def _timetable(self) -> Timetable:
        pipeline, count = self.tiled.pipeline, len(self.products)
        end = reads_end = count - self.lead
        timetable = Timetable(list, {-self.lead: [self._publish]})
        if pipeline.straight:
            # Early, since they must have landed at the next barrier.
            transfers = range(-self.lead, count // 4)
        elif pipeline.buffers == 1:
            reads_end = max(count - 3 * self.engine.slice_products // 4, count // 2)
            timetable[reads_end].append(lambda step: self.kernel.barrier())
            transfers = range(reads_end, end)
        else:
            transfers = range(end - self.lead)
        first_uses: dict[Operand, int] = {}
        for position, product in enumerate(self.products):
            for operand in (product.rows, product.columns):
                first_uses.setdefault(operand, position)
        for operand, first_use in first_uses.items():
            position = first_use - self.lead
            # A barrier waits for the reads, so the last should be well ahead of it.
            hurried = min(position, position * max(reads_end - self.lead // 2, 0) // end)
            timetable[hurried].append(partial(self._read, operand))
        for number, (side, turn) in enumerate(self.turns):
            position = transfers.start + number * len(transfers) // len(self.turns)
            timetable[position].append(partial(self._transfer, side, turn))
        return timetable

    def _perform(self, actions: list[Action], step: Index) -> None:
        if actions:
            self.kernel.keep_order()
            for action in actions:
                action(step)
            self.kernel.keep_order()

    def _step(self, step: Index, timetable: Timetable, sums: Registers) -> None:
        count, current = len(self.products), self.operands
        for position, product in enumerate(self.products):
            if position == count - self.lead:
                self.operands = {}  # The reads from here on are for the next step.
            self._perform(timetable[position], step)
            self._perform(timetable[position - count], step + 1)
            self.engine.add_product(sums, product, current)

    def run(self, sums: Registers) -> None:
        kernel, pipeline, timetable = self.kernel, self.tiled.pipeline, self._timetable()
        if not pipeline.straight:
            for side, turn in self.turns:
                self._transfer(side, turn, as_index(-1))
        for position in range(-self.lead, 0):
            self._perform(timetable[position], Index())
        # Only registers carry a value from one lap of a loop to the next.
        slots = [(key, turn) for key, turns in self.operands.items() for turn in range(len(turns))]
        carried = kernel.registers("carried", len(slots), vector_type(WORD, self.engine.call_words))

        def carry() -> None:
            for slot, (operand, turn) in enumerate(slots):
                carried[slot] = self.operands[operand][turn]

        carry()
        # With a step for each buffer in a lap, no address in LDS changes from lap to lap.
        in_a_lap = math.gcd(self.tiled.steps, pipeline.buffers)
        with kernel.loop("step", self.tiled.steps // in_a_lap) as lap:
            for slot, (operand, turn) in enumerate(slots):
                self.operands[operand][turn] = kernel.bind(carried[slot])
            for number in range(in_a_lap):
                self._step(lap * in_a_lap + number, timetable, sums)
            carry()
        if pipeline.straight:
            kernel.wait_for_loads_to_lds()
