"""Turns a manifest's JSON, which may come from a stranger, into a Manifest that can be trusted.

What is malformed raises one of MALFORMED.
"""

from typing import Any

from gfxtune_runtime.arena import plan_arena, validate_arena
from gfxtune_runtime.dtypes import DTYPES
from gfxtune_runtime.manifest import ROLES, Arena, BufferEntry, IndexCheckEntry, Launch, Manifest

MALFORMED = ValueError, TypeError, LookupError, AttributeError, RecursionError


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _validate_index_checks(manifest: Manifest) -> None:
    filled = set(manifest.inputs).union(*(launch.outputs for launch in manifest.launches))
    for check in manifest.index_checks:
        what = f"the index check of {check.buffer!r}"
        _require(check.buffer in filled, f"{what} is of no input, nor of what a launch writes")
        are_numbers = all(type(number) is int for number in (check.low, check.high, check.extent))
        _require(are_numbers, f"{what} has no valid range")
        _require(set(check.inputs) <= set(manifest.inputs), f"{what} names an unknown input")


def _validate_buffers(buffers: dict[str, BufferEntry], used: set[str], ports: set[str]) -> None:
    unknown = (used | ports) - set(buffers)
    _require(not unknown, f"it does not declare {', '.join(sorted(unknown))}")
    for name, entry in buffers.items():
        sized = all(type(extent) is int and extent >= 0 for extent in entry.shape)
        _require(entry.dtype in DTYPES and sized, f"the buffer {name!r} has no valid type or shape")
        roles = ("input", "output") if name in ports else ROLES
        _require(entry.role in roles, f"the buffer {name!r} cannot have the role {entry.role!r}")


def _validate_launch(launch: Launch, buffers: dict[str, BufferEntry]) -> None:
    for sizes in (launch.grid, launch.block):
        is_line = type(sizes[0]) is int and 0 < sizes[0] < 2**32 and sizes[1:] == [1, 1]
        _require(is_line, f"{sizes} is not a launch size")
    are_places = all(type(n) is int and 0 <= n < len(launch.args) for n in launch.output_args)
    _require(are_places and launch.writes in launch.outputs, f"{launch.task} writes no argument")
    for name in launch.outputs:
        _require(buffers[name].role != "weight", f"{launch.task} writes a weight")


def _parse_launch(fields: dict[str, Any], version: int) -> Launch:
    if version == 1:
        places = [n for n, name in enumerate(fields["args"]) if name == fields["writes"]]
        fields = fields | {"output_args": places}
    return Launch(**fields)


def _validate_file_names(manifest: Manifest) -> None:
    files = [manifest.weights, manifest.self_check, *manifest.files.keys()]
    files += [name for x in manifest.launches for name in (x.code_object, x.llvm_ir or "")]
    _require(all(type(name) is str and "\0" not in name for name in files), "a name is not text")


def parse_manifest(data: dict[str, Any]) -> Manifest:
    buffers = {name: BufferEntry(**entry) for name, entry in data["buffers"].items()}
    launches = [_parse_launch(launch, data["format"]) for launch in data["launches"]]
    used = {name for launch in launches for name in launch.args}
    _validate_buffers(buffers, used, {*data["inputs"], *data["outputs"]})
    for launch in launches:
        _validate_launch(launch, buffers)
    fields: dict[str, Any] = data | {"buffers": buffers, "launches": launches}
    if data["format"] == 1:
        fields.pop("signal", None)  # A kernel that signalled the end of a call.
        fields["weights_crc32"] = None
        fields["index_checks"] = []
        fields["arena"] = plan_arena(buffers, launches, checked=())
    else:
        _require(type(data["weights_crc32"]) is list, "it has no checksums of the weights")
        fields["index_checks"] = [IndexCheckEntry(**check) for check in data["index_checks"]]
        fields["arena"] = Arena(**data["arena"])
    manifest = Manifest(**fields)
    _validate_index_checks(manifest)
    validate_arena(manifest)
    _validate_file_names(manifest)
    for share in (manifest.tolerance, manifest.outliers):
        _require(0 <= share < 1, f"{share} is no tolerance")
    return manifest
