"""What stays in fp32 because running the model showed that it must."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Kept:
    """By the names of ONNX tensors, so that it holds for other shapes and in later releases."""

    tensors: frozenset[str] = frozenset()
    """These are stored in fp32."""
    products: frozenset[str] = frozenset()
    """The convolutions, matmuls and attentions that lead to these multiply in fp32."""

    @staticmethod
    def from_json(data: Mapping[str, Iterable[str]]) -> "Kept":
        return Kept(**{kind: frozenset(map(str, names)) for kind, names in data.items()})

    def to_json(self) -> dict[str, list[str]]:
        """Empty if nothing is kept."""
        return {kind: sorted(names) for kind, names in vars(self).items() if names}

    def __or__(self, other: "Kept") -> "Kept":
        return Kept(self.tensors | other.tensors, self.products | other.products)
