"""What a loaded bundle holds on its GPU, once for all of its shapes."""

from collections.abc import Mapping, Sequence
from functools import cache

from gfxtune_runtime.arena import padded, span_of
from gfxtune_runtime.bundle import Bundle, by_weights_file, read_weights
from gfxtune_runtime.dtypes import Array
from gfxtune_runtime.stream import Stream

DEADLINE_S = 60
"""For any wait for the GPU."""
_STAGING_BYTES = 8 << 20


def _upload(stream: Stream, weights: Mapping[str, Array]) -> dict[str, int]:
    """Their addresses, in one new allocation."""
    address = stream.allocate(sum(padded(weight.nbytes) for weight in weights.values()))
    addresses = {}
    with stream.scope():
        staging = stream.pinned(_STAGING_BYTES)
        for name, weight in weights.items():
            stream.put(address, weight, staging, DEADLINE_S)
            addresses[name] = address
            address += padded(weight.nbytes)
    return addresses


class Memory:
    """The shapes can share one arena, since their calls follow each other on one stream."""

    def __init__(self, stream: Stream, bundles: Sequence[Bundle]) -> None:
        manifests = [bundle.manifest for bundle in bundles]
        self.arena = stream.allocate(max(manifest.arena.bytes for manifest in manifests))
        copied = [span_of(each, [*each.inputs, *each.results]) for each in manifests]
        self.pinned = stream.pinned(max(span.stop for span in copied))
        """The host's image of the arena, as far as inputs and results reach."""
        self.function = cache(stream.load)
        """Loads equal code objects once."""
        self._weights: dict[Bundle, dict[str, int]] = {}
        for file, users in by_weights_file(bundles).items():
            addresses = _upload(stream, read_weights(file, users))
            self._weights |= dict.fromkeys(users, addresses)

    def addresses(self, bundle: Bundle) -> dict[str, int]:
        offsets = bundle.manifest.arena.offsets
        in_arena = {name: self.arena + offset for name, offset in offsets.items()}
        return self._weights[bundle] | in_arena
