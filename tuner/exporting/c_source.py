"""Makes model.c and model.h, with which a C program runs a bundle.

model.c is `templates/model.c`, followed by tables of what the manifests say. The tables also give
the place of each tensor in the bundle's files, so the C code parses nothing. Their fields are in
the order of the template's structs.
"""

import io
import json
import struct
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from gfxtune_runtime.arena import padded
from gfxtune_runtime.comparison import scale_of
from gfxtune_runtime.manifest import WEIGHTS, IndexCheckEntry, Manifest
from gfxtune_runtime.weights import PART_BYTES
from tuner.exporting.c_text import Arrays, braces, commented_braces, literal
from tuner.exporting.ownership import C_HEADER, C_SOURCE

_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
"""It ends with the lengths of the name and of the extra field, which follow it."""


def c_files(bundle: Path, manifests: Mapping[Path, Manifest]) -> dict[str, bytes]:
    """`manifests` are by their folders within `bundle`, which holds the files that they name."""
    templates = files("tuner.exporting") / "templates"
    tables = _Tables(bundle, manifests).text()
    return {
        C_SOURCE: (templates / C_SOURCE).read_bytes() + tables.encode(),
        C_HEADER: (templates / C_HEADER).read_bytes(),
    }


def _tensor_starts(safetensors: Path) -> dict[str, int]:
    with safetensors.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {name: file.tell() + tensor["data_offsets"][0] for name, tensor in header.items()}


def _array_ends(npz: bytes) -> Iterator[int]:
    """The arrays are not compressed, and the elements of each come last in its member."""
    with ZipFile(io.BytesIO(npz)) as archive:
        for member in archive.infolist():
            lengths = _ZIP_LOCAL_HEADER.unpack_from(npz, member.header_offset)
            yield member.header_offset + _ZIP_LOCAL_HEADER.size + sum(lengths) + member.file_size


def _dtype(name: str) -> str:
    return f"GFXTUNE_{name.upper()}"


def _complaint(check: IndexCheckEntry) -> str:
    """That of a computed index is the same whatever the index was."""
    if check.buffer in check.inputs:
        return "NULL"
    return literal(str(check.complaint(np.array([check.high + 1]))))


def _pass_throughs(manifest: Manifest) -> list[str]:
    return [
        braces(manifest.inputs.index(name), number)
        for number, name in enumerate(manifest.outputs)
        if name in manifest.inputs and manifest.buffers[name].bytes
    ]


class _Tables:
    def __init__(self, bundle: Path, manifests: Mapping[Path, Manifest]) -> None:
        self._bundle = bundle
        self._manifests = manifests
        self._first = next(iter(manifests.values()))
        self._arrays = Arrays()
        self._weight_offsets: dict[str, int] = {}
        """On the GPU."""
        self._kernels: list[str] = []
        self._kernel_numbers: dict[tuple[str, str], int] = {}
        """By the code object's hash and the kernel's name, so that equal ones are loaded once."""
        self._index_bytes = 0

    def text(self) -> str:
        manifests = self._manifests.values()
        weights_file = self._weights_file()
        variants = [
            self._variant(f"variant{number}", folder, manifest)
            for number, (folder, manifest) in enumerate(self._manifests.items())
        ]
        bundle = commented_braces(
            arch=literal(self._first.arch),
            kernels=self._arrays.define("Kernel", "all_kernels", self._kernels),
            kernel_count=len(self._kernels),
            variants=self._arrays.define("Variant", "all_variants", variants),
            variant_count=len(variants),
            weights_file=weights_file,
            arena_bytes=max(each.arena.bytes for each in manifests),
            index_bytes=self._index_bytes,
            most_arguments=max((len(x.args) for m in manifests for x in m.launches), default=0),
        )
        function = (
            "static const Bundle *bundle(void) {\n"
            f"    static const Bundle tables = {bundle};\n"
            "    return &tables;\n"
            "}\n"
        )
        return "\n".join([*self._arrays.definitions, function])

    def _weights_file(self) -> str:
        starts = _tensor_starts(self._bundle / WEIGHTS)
        used = {n: w for each in self._manifests.values() for n, w in each.used_weights.items()}
        weights = []
        device_bytes = 0
        for name, entry in used.items():
            self._weight_offsets[name] = device_bytes
            weights.append(braces(starts[name], entry.bytes, device_bytes))
            device_bytes += padded(entry.bytes)
        checksums = [f"{crc32:#010x}" for crc32 in self._first.weights_crc32 or ()]
        return braces(
            literal(WEIGHTS),
            (self._bundle / WEIGHTS).stat().st_size,
            PART_BYTES,
            self._arrays.define("uint32_t", "all_crc32s", checksums),
            self._arrays.define("Weight", "all_weights", weights),
            len(weights),
            device_bytes,
        )

    def _variant(self, prefix: str, folder: Path, manifest: Manifest) -> str:
        define = self._arrays.define
        launches = []
        arguments: list[str] = []
        for launch in manifest.launches:
            kernel = self._kernel_number(folder, manifest, launch.code_object, launch.kernel)
            sizes = launch.grid[0], launch.block[0]
            launches.append(braces(kernel, *sizes, len(arguments), len(launch.args)))
            arguments += [self._place(manifest, name) for name in launch.args]
        pass_throughs = _pass_throughs(manifest)
        index_checks = self._index_checks(manifest)
        return commented_braces(
            signature=braces(
                self._tensors(f"{prefix}_inputs", manifest, manifest.inputs),
                len(manifest.inputs),
                self._tensors(f"{prefix}_outputs", manifest, manifest.outputs),
                len(manifest.outputs),
            ),
            launches=define("Launch", f"{prefix}_launches", launches),
            launch_count=len(launches),
            arguments=define("Place", f"{prefix}_arguments", arguments),
            pass_throughs=define("PassThrough", f"{prefix}_pass_throughs", pass_throughs),
            pass_through_count=len(pass_throughs),
            index_checks=define("IndexCheck", f"{prefix}_index_checks", index_checks),
            index_check_count=len(index_checks),
            self_check=self._file(folder, manifest, manifest.self_check),
            samples=define("Sample", f"{prefix}_samples", self._samples(folder, manifest)),
            tolerance=manifest.tolerance,
            outliers=manifest.outliers,
        )

    def _file(self, folder: Path, manifest: Manifest, name: str) -> str:
        size = (self._bundle / folder / name).stat().st_size
        return braces(literal(str(folder / name)), size, literal(manifest.files[name]))

    def _kernel_number(self, folder: Path, manifest: Manifest, file: str, kernel: str) -> int:
        key = manifest.files[file], kernel
        if key not in self._kernel_numbers:
            self._kernel_numbers[key] = len(self._kernels)
            self._kernels.append(braces(self._file(folder, manifest, file), literal(kernel)))
        return self._kernel_numbers[key]

    def _place(self, manifest: Manifest, name: str) -> str:
        entry = manifest.buffers[name]
        if not entry.bytes:
            return braces("IN_ARENA", 0)  # The caller's pointer may be NULL.
        if entry.role == "input":
            return braces("IN_INPUT", manifest.inputs.index(name))
        if entry.role == "output":
            return braces("IN_OUTPUT", manifest.outputs.index(name))
        if entry.role == "weight":
            return braces("IN_WEIGHTS", self._weight_offsets[name])
        return braces("IN_ARENA", manifest.arena.offsets[name])

    def _tensors(self, array: str, manifest: Manifest, names: list[str]) -> str:
        tensors = []
        for number, name in enumerate(names):
            entry = manifest.buffers[name]
            shape = self._arrays.define("int64_t", f"{array}{number}_shape", entry.shape)
            rank = len(entry.shape)
            tensors.append(
                braces(literal(name), _dtype(entry.dtype), rank, shape, entry.bytes, "NULL")
            )
        return self._arrays.define("gfxtune_tensor", array, tensors)

    def _index_checks(self, manifest: Manifest) -> list[str]:
        checks = []
        host_offset = 0
        for check in manifest.index_checks:
            entry = manifest.buffers[check.buffer]
            if not entry.bytes:
                continue
            where = self._place(manifest, check.buffer), _dtype(entry.dtype), entry.bytes
            texts = literal(check.layer), _complaint(check)
            checks.append(braces(*where, host_offset, check.low, check.high, *texts))
            host_offset += padded(entry.bytes)
        self._index_bytes = max(self._index_bytes, host_offset)
        return checks

    def _samples(self, folder: Path, manifest: Manifest) -> list[str]:
        content = (self._bundle / folder / manifest.self_check).read_bytes()
        names = [*manifest.inputs, *manifest.outputs]
        samples = []
        for name, end in zip(names, _array_ends(content), strict=True):
            entry = manifest.buffers[name]
            start = end - entry.bytes
            scale = 0.0
            if name in manifest.outputs:
                scale = scale_of(entry.view(np.frombuffer(content, np.uint8)[start:end]))
            samples.append(braces(start, manifest.arena.offsets[name], scale))
        return samples
