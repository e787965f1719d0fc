from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gfxtune_runtime.arena import plan_arena, span_of, validate_arena
from gfxtune_runtime.manifest import Arena, BufferEntry

ROLES = {"x": "input", "y": "output", "w": "weight"} | dict.fromkeys("abcde", "intermediate")


def planned(launches, sizes=None, checked=()):
    """Each launch is a string of the buffers that it names."""
    sizes = dict.fromkeys(ROLES, 1000) | (sizes or {})
    buffers = {name: BufferEntry("uint8", [sizes[name]], role) for name, role in ROLES.items()}
    launches = [SimpleNamespace(args=list(args)) for args in launches]
    return SimpleNamespace(
        buffers=buffers,
        launches=launches,
        index_checks=[SimpleNamespace(buffer=name) for name in checked],
        arena=plan_arena(buffers, launches, checked),
    )


@given(
    st.lists(st.text(list(ROLES), min_size=1, max_size=4), max_size=8),
    st.fixed_dictionaries(dict.fromkeys(ROLES, st.integers(0, 900))),
)
def test_buffers_share_memory_only_if_no_launch_lies_in_both_their_lives(launches, sizes):
    manifest = planned(launches, sizes)
    validate_arena(manifest)
    offsets = manifest.arena.offsets
    assert set(offsets) == {"x", "y", *"".join(launches)} - {"w"}
    places = {name: set(range(start, start + sizes[name])) for name, start in offsets.items()}
    uses = {name: [n for n, args in enumerate(launches) if name in args] for name in offsets}
    for a, b in combinations(offsets, 2):
        if places[a] & places[b]:
            assert ROLES[a] == ROLES[b] == "intermediate"
            assert uses[a][-1] < uses[b][0] or uses[b][-1] < uses[a][0]


def test_a_chain_needs_two_intermediates():
    assert planned(["xwa", "ab", "bc", "cd", "dy"]).arena.bytes == 4 * 1024


def test_a_buffer_that_launches_write_in_parts_is_live_between_them():
    manifest = planned(["xaa", "xb", "bc", "ca", "ay"])
    offsets = manifest.arena.offsets
    assert len(set(offsets.values())) == 5
    manifest.arena = Arena(manifest.arena.bytes, offsets | {"b": offsets["a"]})
    with pytest.raises(ValueError, match=r"'b'.* overlaps 'a'"):
        validate_arena(manifest)


def test_a_checked_intermediate_is_never_reused_and_lies_with_the_outputs():
    manifest = planned(["xa", "xb", "bc", "cy"], checked=["a"])
    assert len(set(manifest.arena.offsets.values())) == 5
    assert span_of(manifest, ["y", "a"]) == slice(1024, 3048)
    manifest.arena = planned(["xa", "xb", "bc", "cy"]).arena
    with pytest.raises(ValueError, match="overlaps 'a'"):
        validate_arena(manifest)
