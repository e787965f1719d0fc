"""The GPUs that `--target` knows by name. Adding one is a row."""

import difflib
import re

from hwparams.architectures import ARCHITECTURES
from hwparams.gpu import Gpu

MIB = 1 << 20

# name, architecture, compute units, MHz, GB/s, L2 MiB, L3 MiB, GiB of its largest version. The
# first row of an architecture stands for its bare gfx name. An MI250 is two of its row.
_DISCRETE = (
    ("r9-nano", "gfx803", 64, 1000, 512, 2, 0, 4),
    ("rx-580", "gfx803", 36, 1340, 256, 2, 0, 8),
    ("rx-vega-64", "gfx900", 64, 1546, 484, 4, 0, 8),
    ("rx-vega-56", "gfx900", 56, 1471, 410, 4, 0, 8),
    ("mi25", "gfx900", 64, 1500, 484, 4, 0, 16),
    ("mi50", "gfx906", 60, 1725, 1024, 4, 0, 32),
    ("mi60", "gfx906", 64, 1800, 1024, 4, 0, 32),
    ("radeon-vii", "gfx906", 60, 1750, 1024, 4, 0, 16),
    ("mi100", "gfx908", 120, 1502, 1228, 8, 0, 32),
    ("mi210", "gfx90a", 104, 1700, 1600, 8, 0, 64),
    ("mi250", "gfx90a", 104, 1700, 1600, 8, 0, 64),
    ("mi250x", "gfx90a", 110, 1700, 1600, 8, 0, 64),
    ("mi300x", "gfx942", 304, 2100, 5300, 32, 256, 192),
    ("mi300a", "gfx942", 228, 2100, 5300, 24, 256, 128),
    ("mi325x", "gfx942", 304, 2100, 6000, 32, 256, 256),
    ("mi355x", "gfx950", 256, 2400, 8000, 32, 256, 288),
    ("mi350x", "gfx950", 256, 2200, 8000, 32, 256, 288),
    ("rx-5700-xt", "gfx1010", 40, 1905, 448, 4, 0, 8),
    ("rx-5700", "gfx1010", 36, 1725, 448, 4, 0, 8),
    ("v520", "gfx1011", 36, 1600, 512, 4, 0, 8),
    ("rx-5500-xt", "gfx1012", 22, 1845, 224, 2, 0, 8),
    ("rx-6900-xt", "gfx1030", 80, 2250, 512, 4, 128, 16),
    ("rx-6800-xt", "gfx1030", 72, 2250, 512, 4, 128, 16),
    ("rx-6800", "gfx1030", 60, 2105, 512, 4, 128, 16),
    ("rx-6700-xt", "gfx1031", 40, 2581, 384, 3, 96, 12),
    ("rx-6600-xt", "gfx1032", 32, 2589, 256, 2, 32, 8),
    ("rx-6600", "gfx1032", 28, 2491, 224, 2, 32, 8),
    ("rx-6500-xt", "gfx1034", 16, 2815, 144, 1, 16, 8),
    ("rx-7900-xtx", "gfx1100", 96, 2500, 960, 6, 96, 24),
    ("rx-7900-xt", "gfx1100", 84, 2400, 800, 6, 80, 20),
    ("rx-7900-gre", "gfx1100", 80, 2245, 576, 6, 64, 16),
    ("w7900", "gfx1100", 96, 2500, 864, 6, 96, 48),
    ("w7800", "gfx1100", 70, 2525, 576, 6, 64, 32),
    ("w7800-48gb", "gfx1100", 70, 2525, 864, 6, 96, 48),
    ("rx-7800-xt", "gfx1101", 60, 2430, 624, 4, 64, 16),
    ("rx-7700-xt", "gfx1101", 54, 2544, 432, 4, 48, 12),
    ("rx-7600", "gfx1102", 32, 2655, 288, 2, 32, 8),
    ("rx-9060-xt", "gfx1200", 32, 3130, 320, 4, 32, 16),
    ("rx-9060", "gfx1200", 28, 2990, 288, 4, 32, 8),
    ("rx-9070-xt", "gfx1201", 64, 2970, 640, 8, 64, 16),
    ("rx-9070", "gfx1201", 56, 2520, 640, 8, 64, 16),
    ("rx-9070-gre", "gfx1201", 48, 2790, 432, 6, 48, 12),
    ("r9700", "gfx1201", 64, 2920, 640, 8, 64, 32),
    ("h100", "sm_90", 132, 1980, 3350, 50, 0, 80),
)
# Their memory is the host's, so the bandwidths are typical figures and the sizes unknown.
_INTEGRATED = (
    ("ryzen-5000-igpu", "gfx90c", 8, 2000, 51, 1, 0, 0),
    ("steam-deck", "gfx1033", 8, 1600, 88, 1, 0, 0),
    ("radeon-680m", "gfx1035", 12, 2200, 102, 2, 0, 0),
    ("ryzen-7000-igpu", "gfx1036", 2, 2200, 83, 0.25, 0, 0),
    ("radeon-780m", "gfx1103", 12, 2700, 90, 2, 0, 0),
    ("radeon-890m", "gfx1150", 16, 2900, 120, 2, 0, 0),
    ("radeon-8060s", "gfx1151", 40, 2900, 256, 2, 32, 0),
    ("radeon-8050s", "gfx1151", 32, 2800, 256, 2, 32, 0),
    ("radeon-860m", "gfx1152", 8, 3000, 120, 1, 0, 0),
    ("radeon-820m", "gfx1153", 2, 2800, 90, 1, 0, 0),
)
# MHz with all matrix cores busy, as `benchmarks/amd_timings.py --fit` finds them from the matmul
# times of others. The MI300A is only assumed to be like the MI300X. For the MI210, the MI355X and
# the RX 7900 GRE the peak clock fits best.
_MATRIX_CLOCKS = {"mi300x": 1120, "mi300a": 1120, "radeon-8060s": 2560}

PRODUCTS = {
    name: Gpu(
        name,
        ARCHITECTURES[arch],
        units,
        mhz,
        gbps,
        int(l2 * MIB),
        l3 * MIB,
        integrated,
        matrix_clock_mhz=_MATRIX_CLOCKS.get(name, 0),
        memory_mib=gib * 1024,
    )
    for rows, integrated in ((_DISCRETE, False), (_INTEGRATED, True))
    for name, arch, units, mhz, gbps, l2, l3, gib in rows
}
AMD_PRODUCTS = [gpu for gpu in PRODUCTS.values() if gpu.arch.vendor == "amd"]
_NICKNAMES = {"strix-halo": PRODUCTS["radeon-8060s"]}
_BY_NAME = {gpu.arch.name: gpu for gpu in reversed(PRODUCTS.values())} | PRODUCTS | _NICKNAMES
_NOT_OF_A_NAME = re.compile(r"amd|radeon|instinct|nvidia|graphics|\b(ai|pro)\b|\(tm\)|[\W_]")


class UnknownGpuError(ValueError):
    """A name or a report from which no GPU can be made out."""


def spelling(name: str) -> str:
    """A GPU's name without case, punctuation, feature flags or brand words."""
    return _NOT_OF_A_NAME.sub("", name.lower().split(":")[0])


def find_product(name: str) -> Gpu:
    """The GPU that a product or gfx name stands for, however it is spelled."""
    known = {spelling(key): key for key in _BY_NAME}
    wanted = spelling(name)
    if key := known.get(wanted) or known.get(f"rx{wanted}"):
        return _BY_NAME[key]
    nearest = [known[match] for match in difflib.get_close_matches(wanted, known, cutoff=0.4)]
    hint = f"the nearest names are {', '.join(nearest)}; " if nearest else ""
    raise UnknownGpuError(f"unknown target {name!r}: {hint}`gfxtune targets` lists them all")
