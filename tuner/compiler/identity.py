"""Names the compiler, so that a log can tell which of its records still hold."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# All our code that shapes a candidate's kernels, their check or their latency.
_SOURCES = (
    "gfxtune_runtime/comparison.py",
    "gfxtune_runtime/cuda.py",
    "gfxtune_runtime/devices.py",
    "gfxtune_runtime/driver.py",
    "gfxtune_runtime/dtypes.py",
    "gfxtune_runtime/hip.py",
    "gfxtune_runtime/stream.py",
    "hwparams/**/*.py",
    "logs/instruction_numbers.py",
    "strategies/**/*.py",
    "tuner/checking/**/*.py",
    "tuner/compiler/**/*.py",
    "tuner/emulator/coroutine.py",
    "tuner/emulator/lanes.py",
    "tuner/emulator/machine.py",
    "tuner/emulator/memory.py",
    "tuner/emulator/runtime.*",
    "tuner/emulator/translation.py",
    "tuner/measure/**/*.py",
    "tuner/search/candidates.py",
    "tuner/search/estimate.py",
    "tuner/search/floors.py",
    "tuner/job/judges.py",
    "tuner/job/worker_side.py",
)


@cache
def compiler_identity() -> str:
    """The versions of TVM and llvmlite, and a hash of those sources."""
    digest = hashlib.sha256()
    for pattern in _SOURCES:
        for path in sorted(_ROOT.glob(pattern)):
            digest.update(path.read_bytes())
    return f"tvm {version('apache-tvm')}, llvmlite {version('llvmlite')}, {digest.hexdigest()[:12]}"
