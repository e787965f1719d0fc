"""The end of every contraction kernel: apply the fused operators to the sums, and store."""

from dataclasses import dataclass

from strategies.kernels.builder import Value
from strategies.kernels.values import Vectors, nearest_inside
from strategies.tasks.expression import TRUE, both, within
from strategies.tasks.index import Axis, Index, substitute, unravel
from strategies.tasks.node import Node
from strategies.tasks.task import Contraction, Store


@dataclass(frozen=True)
class Epilogue:
    """Works on the vector that starts at (row, column); that may lie past the edge."""

    vectors: Vectors
    body: Contraction
    batch: Index

    def _point(self, row: Index, column: Index) -> dict[Axis, Index]:
        body, lane = self.body, self.vectors.lane
        _, rows, columns, _ = body.sizes
        return {
            **unravel(self.batch, body.batch),
            **unravel(row.clamp(rows), body.rows),
            body.column: nearest_inside(column + lane.index, lane, columns),
        }

    def fetch(self, row: Index, column: Index) -> None:
        """Starts loading the bias, the residual and the like."""
        for value in self.body.values:
            self.vectors.fetch(substitute(value, self._point(row, column)))

    def _stores(self, row: Index, column: Index, sums: list[Value]) -> list[Store]:
        finished = self.body.finished_from(self.vectors.holding(sums))
        return [store.at(self._point(row, column)) for store in finished.stores]

    def values(self, row: Index, column: Index, sums: list[Value]) -> list[Value]:
        """Of a contraction with one result."""
        (store,) = self._stores(row, column, sums)
        return self.vectors(store.value)

    def store(self, row: Index, column: Index, sums: list[Value], wanted: Node = TRUE) -> None:
        _, rows, columns, _ = self.body.sizes
        inside = both(within(row, rows), within(column + self.vectors.lane.index, columns))
        for store in self._stores(row, column, sums):
            self.vectors.store(store.only_if(both(wanted, inside)))
