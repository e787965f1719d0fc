"""A test double of libamdhip64, for the unchanged HIP adapter to load.

A C shim forwards each call to `Runtime`. That checks every launch against the code object's
metadata, as HIP does not, and runs the kernel's LLVM IR on the CPU. A code object holds no IR, so
the double finds it by hash, in the compile workers' outputs that pass through this process or in
the bundle named in its settings.
"""

import ctypes
import gc
import json
import os
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from hwparams.report import architecture_named
from tuner.compiler.binary import Binary
from tuner.compiler.code_object import read_metadata
from tuner.emulator.machine import Argument, CpuKernel
from tuner.errors import InputError, TrialError

# The parameters, from hip_runtime_api.h: p(ointer), z (size_t), u(nsigned), i(nt), b(yte).
PROTOTYPES = {
    "hipInit": "u", "hipGetDeviceCount": "p", "hipSetDevice": "i", "hipDeviceGetAttribute": "pii",
    "hipGetDeviceProperties": "pi", "hipGetDevicePropertiesR0600": "pi", "hipMemGetInfo": "pp",
    "hipMalloc": "pz", "hipFree": "p", "hipHostMalloc": "pzu", "hipHostFree": "p",
    "hipEventQuery": "p", "hipMemcpyHtoDAsync": "ppzp", "hipMemcpyDtoHAsync": "ppzp",
    "hipMemcpyDtoDAsync": "ppzp", "hipMemsetD8Async": "pbzp", "hipModuleLoadData": "pp",
    "hipModuleUnload": "p", "hipModuleGetFunction": "ppp", "hipModuleLaunchKernel": "puuuuuuuppp",
    "hipStreamCreateWithFlags": "pu", "hipStreamDestroy": "p", "hipStreamQuery": "p",
    "hipStreamSynchronize": "p", "hipEventCreateWithFlags": "pu", "hipEventDestroy": "p",
    "hipEventRecord": "pp", "hipEventElapsedTime": "ppp", "hipStreamBeginCapture": "pi",
    "hipStreamEndCapture": "pp", "hipGraphInstantiateWithFlags": "ppz", "hipGraphLaunch": "pp",
    "hipGraphDestroy": "p", "hipGraphExecDestroy": "p", "hipDeviceGetPCIBusId": "pii",
    "hipDeviceTotalMem": "pi", "hipMemcpyHtoD": "ppz", "hipMemcpyDtoH": "ppz",
    "hipGetDevice": "p",
}  # fmt: skip
C_TYPES = {"p": "void*", "z": "unsigned long", "u": "unsigned", "i": "int", "b": "unsigned char"}
MI210 = {"name": "AMD Instinct MI210", "arch": "gfx90a:sramecc+:xnack-", "processors": 104}
RX7900 = {"name": "Radeon RX 7900 XTX", "arch": "gfx1100", "processors": 48}
IGPU = {"name": "AMD Radeon Graphics", "arch": "gfx1036", "processors": 1, "integrated": 1}
DISABLE_TIMING, DISABLE_SYSTEM_FENCE = 0x2, 0x20000000
COLD_CACHE_US = 3


def build(root, rocm):
    """Makes `root` a ROCM_PATH with the library of ROCm 5, 6 or 7."""
    lines = [
        "int PyGILState_Ensure(void); void PyGILState_Release(int);",
        "int PyRun_SimpleStringFlags(const char*, void*);",
        "int (*forward)(const char*, unsigned long*);",
        "static int call(const char* name, unsigned long* args) { if (!forward) {",
        "  int state = PyGILState_Ensure();",
        f'  PyRun_SimpleStringFlags("import tests.fake_hip as f; f.install({rocm})", 0);',
        "  PyGILState_Release(state); } return forward(name, args); }",
        'const char* hipGetErrorString(int code) { return "an error of the double"; }',
    ]
    for name, kinds in PROTOTYPES.items():
        if rocm >= 6 or not name.endswith("R0600"):
            parameters = ", ".join(f"{C_TYPES[kind]} a{n}" for n, kind in enumerate(kinds))
            values = ", ".join(f"(unsigned long) a{n}" for n in range(len(kinds)))
            lines.append(
                f"int {name}({parameters})"
                f'{{ return call("{name}", (unsigned long[]) {{{values}}}); }}'
            )
    (root / "lib").mkdir(parents=True)
    (root / "shim.c").write_text("\n".join(lines))
    compiler = [sys.executable, "-m", "ziglang", "cc", "-O1", "-shared", "-fPIC", "-nostdlib"]
    name = f"libamdhip64.so.{rocm}"
    command = [*compiler, "shim.c", f"-Wl,-soname,{name}", "-o", f"lib/{name}"]
    subprocess.run(command, cwd=root, check=True)
    return root


def read_diary(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class HipError(Exception):
    pass


def require(condition, code):
    if not condition:
        raise HipError(code)


def at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def put(address, layout, *values):
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))


class Runtime:
    """Work is queued, and runs only when the host asks, as it may on a GPU. Time is made up:
    each launch takes 2 µs, and 1 ns for each of its work-items.

    What a download brings stays in the GPU's cache until a system fence, which is made by a
    finished wait for the stream, or by an event that does not disable it. Such an event also leaves
    the cache cold for the next kernel.

    Settings, as JSON in $FAKE_HIP: `devices`, `graphs`, `bundle`, `blocking_calls`, `stall_s`;
    `faults`, a folder in which the files abort, hang, sticky, wrong, nan and fast each cause that
    once; `always`, one of those; and `resets`, how many starts find no GPU after an abort;
    `diary`, a file that gets the device, start and end of each run of queued work; `dispatch_us`,
    the host's time to enqueue one thing, which before ROCm 7 each node of a graph is; `stuck`, for
    a stream that never finishes; `free_bytes`, and `bytes_per_us` for fills.
    """

    def __init__(self, rocm):
        self.rocm, self.settings = rocm, json.loads(os.environ.get("FAKE_HIP", "{}"))
        self.devices = self.settings.get("devices", [MI210])
        if os.environ.get("ROCR_VISIBLE_DEVICES") == "":
            self.devices = []
        self.objects, self.memory, self.kernels = {}, {}, {}
        self.queue, self.capture, self.device = [], None, 0
        self.clock_us, self.sticky = 0.0, False
        self.host_us, self.cached_downloads, self.is_cold = 0.0, [], False
        self.launches = 0

    def __call__(self, name, args):
        name = name.decode()
        try:
            require(not self.sticky, 700)
            getattr(self, name)(*args[: len(PROTOTYPES[name])])
        except HipError as error:
            return error.args[0]
        except BaseException as error:
            print(f"the double failed: {error!r}", flush=True)
            os.abort()
        return 0

    def fault(self, name):
        if self.settings.get("always") == name:
            return True
        try:
            Path(self.settings.get("faults", "/nonexistent"), name).unlink()
        except FileNotFoundError:
            return False
        return True

    def new(self, out, kind, value=None):
        self.objects[handle := len(self.objects) + 1] = kind, value
        put(out, "Q", handle)

    def get(self, handle, kind):
        if (handle, kind) == (0, "stream"):
            return None  # the default stream
        require(self.objects.get(handle, [None])[0] == kind, 400)
        return self.objects[handle][1]

    def destroy(self, handle, kind):
        self.get(handle, kind)
        self.drain()
        self.objects[handle] = None, None

    def allocate(self, out, size, kind):
        require(size < 1 << 32, 2)
        raw = np.full(size + 256, 0xFF, np.uint8)
        block = raw[-raw.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block, kind
        put(out, "Q", block.ctypes.data)

    def release(self, address):
        assert not self.settings.get("stuck"), "this would never return"
        self.drain()
        require(self.memory.pop(address, None), 1)

    def rest_of(self, address, *kinds):
        for start, (block, kind) in self.memory.items():
            if start <= address < start + block.size and kind in kinds:
                return block[address - start :]
        raise HipError(1)

    def enqueue(self, stream, work):
        self.get(stream, "stream")
        if self.capture is None:
            self.host_us += self.settings.get("dispatch_us", 0)
            self.queue.append((self.host_us, work))
        else:
            self.capture.append(work)

    def system_fence(self):
        for target, data in self.cached_downloads:
            target[...] = data
        self.cached_downloads.clear()

    def catch_up(self):
        """The host has waited for all work."""
        self.system_fence()
        self.host_us = max(self.host_us, self.clock_us)

    def drain(self):
        started, had_work = time.monotonic(), bool(self.queue)
        while self.queue:
            enqueued_us, work = self.queue.pop(0)
            self.clock_us = max(self.clock_us, enqueued_us)
            work()
        if had_work and "diary" in self.settings:
            with Path(self.settings["diary"]).open("a") as diary:
                diary.write(f"[{self.device}, {started}, {time.monotonic()}]\n")

    def hipInit(self, flags):
        resets = list(Path(self.settings.get("faults", "/nonexistent")).glob("reset*"))
        require(self.devices and not (resets and self.fault(resets[0].name)), 100)

    def hipGetDeviceCount(self, out):
        put(out, "i", len(self.devices))

    def hipGetDevice(self, out):
        put(out, "i", self.device)

    def hipSetDevice(self, index):
        require(index < len(self.devices), 101)
        self.device = index

    def hipDeviceGetAttribute(self, out, attribute, index):
        device = self.devices[index]
        values = {
            74: 65536, 71: 0 if self.rocm == 5 else 65536, 56: 1024, 63: device["processors"],
            87: 32 if device["arch"].startswith("gfx1") else 64, 5: 1_700_000, 19: 0,
            16: device.get("integrated", 0),
        }  # fmt: skip
        require(attribute in values, 1)
        put(out, "i", values[attribute])

    def properties(self, out, index, size, arch_offset):
        at(out, size)[:] = 0x55
        put(out, "256s", self.devices[index]["name"].encode())
        put(out + arch_offset, "256s", self.devices[index]["arch"].encode())

    def hipGetDeviceProperties(self, out, index):
        self.properties(out, index, 792, 396)

    def hipGetDevicePropertiesR0600(self, out, index):
        self.properties(out, index, 1472, 1160)

    def hipDeviceGetPCIBusId(self, out, size, index):
        # Each test has GPUs of its own.
        machine = zlib.crc32(self.settings.get("faults", "").encode())
        put(out, f"{size}s", f"double{machine:x}:{index:02x}:00.0".encode())

    def hipDeviceTotalMem(self, out, index):
        put(out, "Q", self.settings.get("memory", 1 << 32))

    def hipMemGetInfo(self, free, total):
        put(free, "Q", self.settings.get("free_bytes", 1 << 31))
        put(total, "Q", 1 << 32)

    def hipMalloc(self, out, size):
        self.allocate(out, size, "device")

    def hipHostMalloc(self, out, size, flags):
        self.allocate(out, size, "pinned")

    hipFree = hipHostFree = release

    def copy(self, target, source, size, stream):
        require(size <= min(target.size, source.size), 1)
        self.enqueue(stream, lambda: np.copyto(target[:size], source[:size]))

    def hipMemcpyHtoDAsync(self, target, source, *rest):
        self.copy(self.rest_of(target, "device"), self.rest_of(source, "pinned"), *rest)

    def hipMemcpyDtoHAsync(self, target, source, size, stream):
        if not size:
            return
        target, source = self.rest_of(target, "pinned"), self.rest_of(source, "device")
        require(size <= min(target.size, source.size), 1)
        self.enqueue(
            stream, lambda: self.cached_downloads.append((target[:size], source[:size].copy()))
        )

    def hipMemcpyHtoD(self, target, source, size):
        if size:
            self.rest_of(target, "device")[:size] = at(source, size)

    def hipMemcpyDtoH(self, target, source, size):
        if size:
            at(target, size)[:] = self.rest_of(source, "device")[:size]

    def hipMemcpyDtoDAsync(self, target, source, *rest):
        self.copy(self.rest_of(target, "device"), self.rest_of(source, "device"), *rest)

    def hipMemsetD8Async(self, target, value, size, stream):
        target = self.rest_of(target, "device")
        require(size <= target.size, 1)

        def fill():
            target[:size] = value
            self.clock_us += size / self.settings.get("bytes_per_us", 2e6)

        self.enqueue(stream, fill)

    def hipModuleLoadData(self, out, image):
        require(at(image, 4).tobytes() == b"\x7fELF", 200)
        sections, entry_bytes, count = struct.unpack("<40xQ10xHH2x", at(image, 64))
        code = at(image, sections + entry_bytes * count).tobytes()
        # Byte 8 is the code object's version less 2, and version 6 came with ROCm 6.3.
        require(code[8] + 2 <= (5 if self.rocm < 7 else 6), 200)
        try:
            metadata = self.kernels.setdefault(code, {}).get("metadata") or read_metadata(code)
        except InputError as error:
            raise HipError(200) from error
        arch = self.devices[self.device]["arch"].partition(":")[0]
        require(metadata["amdhsa.target"] == f"amdgcn-amd-amdhsa--{arch}", 209)
        self.kernels[code]["metadata"] = metadata
        if "cpu" not in self.kernels[code]:
            name = metadata["amdhsa.kernels"][0][".name"]
            self.kernels[code]["cpu"] = CpuKernel(
                self.llvm_ir(code), name, architecture_named(arch)
            )
        self.new(out, "module", code)

    def llvm_ir(self, code):
        for path in Path(self.settings.get("bundle", "/nonexistent")).rglob("*.hsaco"):
            if path.read_bytes() == code:
                return path.with_suffix(".ll").read_text()
        return next(o.llvm_ir for o in gc.get_objects() if type(o) is Binary and o.code == code)

    def hipModuleUnload(self, module):
        self.destroy(module, "module")

    def hipModuleGetFunction(self, out, module, name):
        known = self.kernels[self.get(module, "module")]
        declared = [
            k
            for k in known["metadata"]["amdhsa.kernels"]
            if k[".name"] == ctypes.string_at(name).decode()
        ]
        require(declared, 500)
        self.new(out, "function", (module, declared[0], known["cpu"]))

    def hipModuleLaunchKernel(self, function, *rest):
        grid, block, (shared, stream, parameters, extra) = rest[:3], rest[3:6], rest[6:]
        module, declared, kernel = self.get(function, "function")
        self.get(module, "module")
        require(parameters and not extra and not shared and grid[0] * block[0] < 2**32, 1)
        require(np.prod(block) <= declared[".max_flat_workgroup_size"], 719)
        require(list(block) == declared[".reqd_workgroup_size"] and list(grid[1:]) == [1, 1], 9)
        require(
            declared[".group_segment_fixed_size"] <= 65536
            and not declared[".private_segment_fixed_size"],
            701,
        )
        require(all(a[".value_kind"] == "global_buffer" for a in declared[".args"]), 1)
        slots = struct.unpack(
            f"{len(declared['.args'])}Q", at(parameters, 8 * len(declared[".args"]))
        )
        addresses = [struct.unpack("Q", at(slot, 8))[0] for slot in slots]
        require(all(address % 16 == 0 for address in addresses), 1)
        buffers = [self.rest_of(address, "device") for address in addresses]
        writes = [a.get(".actual_access") == "write_only" for a in declared[".args"]]
        self.enqueue(stream, lambda: self.execute(kernel, buffers, writes, grid[0], block[0]))

    def execute(self, kernel, buffers, writes, workgroups, threads):
        if self.fault("abort"):
            for number in range(self.settings.get("resets", 0)):
                Path(self.settings["faults"], f"reset{number}").touch()
            print("Memory access fault by GPU node-1. Reason: Page not present.", flush=True)
            os.abort()
        if self.fault("hang"):
            time.sleep(3600)
        self.sticky = self.fault("sticky")
        arguments = [
            Argument.output("", b) if w else Argument("", b)
            for b, w in zip(buffers, writes, strict=True)
        ]
        try:
            kernel.launch(arguments, np.arange(workgroups), threads)
        except TrialError:
            self.sticky = True
        require(not self.sticky, 700)
        for name, value in (("wrong", 1e6), ("nan", np.nan)):
            if len(buffers[writes.index(True)]) > 4 and self.fault(name):
                buffers[writes.index(True)][:4] = np.float32([value]).view(np.uint8)
        self.clock_us += 2 + workgroups * threads / 1000 + (COLD_CACHE_US if self.is_cold else 0)
        self.is_cold = False
        self.launches += 1

    def hipStreamCreateWithFlags(self, out, flags):
        self.new(out, "stream")

    def hipStreamDestroy(self, stream):
        self.destroy(stream, "stream")

    def hipStreamQuery(self, stream):
        self.get(stream, "stream")
        was_busy = bool(self.queue)
        self.drain()
        require(not was_busy and not self.settings.get("stuck"), 600)
        self.catch_up()

    def hipStreamSynchronize(self, stream):
        require(self.settings.get("blocking_calls"), 801)
        self.drain()
        self.catch_up()
        time.sleep(self.settings.get("stall_s", 0))

    def hipEventCreateWithFlags(self, out, flags):
        require(not flags & ~(DISABLE_TIMING | DISABLE_SYSTEM_FENCE), 1)
        self.new(out, "event", SimpleNamespace(flags=flags, time_us=None))

    def hipEventDestroy(self, event):
        self.destroy(event, "event")

    def hipEventRecord(self, event, stream):
        event = self.get(event, "event")

        def record():
            event.time_us = self.clock_us
            if not event.flags & DISABLE_SYSTEM_FENCE:
                self.system_fence()
                self.is_cold = True

        self.enqueue(stream, record)

    def hipEventQuery(self, event):
        event = self.get(event, "event")
        self.drain()
        is_done = event.time_us is None or event.time_us <= self.host_us
        self.host_us += 1
        require(is_done, 600)

    def hipEventElapsedTime(self, out, start, stop):
        start, stop = self.get(start, "event"), self.get(stop, "event")
        require(not (start.flags | stop.flags) & DISABLE_TIMING, 400)
        require(None not in (start.time_us, stop.time_us), 600)
        elapsed_ms = (stop.time_us - start.time_us) / 1000
        put(out, "f", elapsed_ms * (0.01 if self.fault("fast") else 1))

    def hipStreamBeginCapture(self, stream, mode):
        require(self.settings.get("graphs", True), 801)
        self.capture = []

    def hipStreamEndCapture(self, stream, out):
        self.new(out, "graph", self.capture)
        self.capture = None

    def hipGraphInstantiateWithFlags(self, out, graph, flags):
        self.new(out, "replay", list(self.get(graph, "graph")))

    def hipGraphLaunch(self, replay, stream):
        nodes = self.get(replay, "replay")
        for work in nodes if self.rocm < 7 else [lambda: [node() for node in nodes]]:
            self.enqueue(stream, work)

    def hipGraphDestroy(self, graph):
        self.destroy(graph, "graph")

    def hipGraphExecDestroy(self, replay):
        self.destroy(replay, "replay")


_callbacks = []
runtime = None
"""That of this process, once HIP has been called."""


def install(rocm):
    global runtime
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_ulong))
    _callbacks.append(signature(runtime := Runtime(rocm)))
    library = ctypes.CDLL(f"libamdhip64.so.{rocm}", os.RTLD_NOLOAD)
    ctypes.c_void_p.in_dll(library, "forward").value = ctypes.cast(
        _callbacks[-1], ctypes.c_void_p
    ).value
