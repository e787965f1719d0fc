"""What every chip with one instruction set has in common. Adding one is a row."""

from dataclasses import dataclass, replace

KIB = 1024
_GENERIC_TARGETS = {
    "gfx9-generic": ("gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"),
    "gfx9-4-generic": ("gfx942", "gfx950"),
    "gfx10-1-generic": ("gfx101",),
    "gfx10-3-generic": ("gfx103",),
    "gfx11-generic": ("gfx110", "gfx115"),
    "gfx12-generic": ("gfx120",),
}
_LOAD_TO_LDS_BYTES = {"gfx90a": 4, "gfx942": 4, "gfx950": 16, "sm_90": 16}


@dataclass(frozen=True)
class Architecture:
    name: str
    wave_size: int
    simds_per_cu: int
    max_waves_per_simd: int
    register_file: int
    """Vector registers that the waves on one SIMD share, per lane."""
    register_granule: int
    fma_per_cu_clock: int
    """Peak fp32 multiply-adds, counting packed and dual issue."""
    max_registers: int = 256
    """Vector registers one thread may use, accumulation registers included."""
    max_scalar_registers: int = 108
    """The addressable ones, plus VCC and its kin, which a code object counts too."""
    scalar_register_file: int = 0
    """Zero where every wave has its own."""
    lds_bytes: int = 64 * KIB
    """For one workgroup, and also what one compute unit has."""
    lds_bytes_per_clock: int = 128
    cus_per_processor: int = 1
    """Compute units that pool their SIMDs and LDS: RDNA's workgroup processor has two."""
    issue_cycles: int = 4
    """Clocks between two vector instructions of one wave."""
    max_threads: int = 1024
    max_vector_bytes: int = 16
    fast_fma: bool = True
    """Without it, only the multiply-add that flushes subnormals runs at full rate."""
    has_dot2: bool = False
    cus_per_chiplet: int = 0
    """Where each chiplet has its own L2."""
    matrix_overlap: float = 0
    """How much of the vector ALU's work hides behind matrix instructions."""
    memory_latency_cycles: int = 700
    launch_us: float = 2.5
    """From the end of one kernel in a graph to the start of the next."""
    vendor: str = "amd"

    @property
    def matrix_flushes_subnormals(self) -> bool:
        """In 16-bit operands."""
        return self.name == "gfx90a"

    @property
    def is_rdna(self) -> bool:
        return self.name.startswith("gfx1")

    @property
    def has_dual_issue(self) -> bool:
        return self.name.startswith(("gfx11", "gfx12"))

    @property
    def load_to_lds_bytes(self) -> int:
        """The most that a lane can load straight to LDS; zero where kernels do not use that."""
        return _LOAD_TO_LDS_BYTES.get(self.name, 0)

    def runs(self, target: str) -> bool:
        """Whether it loads code built for `target`, which may be one of LLVM's generic ones."""
        return target == self.name or self.name.startswith(_GENERIC_TARGETS.get(target, ()))

    @property
    def simds_per_processor(self) -> int:
        return self.simds_per_cu * self.cus_per_processor


_GCN = Architecture("gfx900", 64, 4, 10, 256, 4, 64, scalar_register_file=800)
_CDNA2 = Architecture(
    "gfx90a", 64, 4, 8, 512, 8, 128, max_registers=512, scalar_register_file=800, has_dot2=True
)
_RDNA2 = Architecture(
    "gfx1030", 32, 2, 16, 1024, 16, 64, cus_per_processor=2, issue_cycles=1, has_dot2=True
)
_RDNA1 = replace(_RDNA2, max_waves_per_simd=20, register_granule=8)
_RDNA3 = replace(_RDNA2, fma_per_cu_clock=128)
_RDNA3_LARGE = replace(_RDNA3, register_file=1536, register_granule=24)

ARCHITECTURES = {
    arch.name: arch
    for arch in (
        replace(_GCN, name="gfx803", fast_fma=False),
        _GCN,
        replace(_GCN, name="gfx90c"),
        *(replace(_GCN, name=name, has_dot2=True) for name in ("gfx906", "gfx908")),
        _CDNA2,
        replace(_CDNA2, name="gfx942", cus_per_chiplet=38),
        replace(
            _CDNA2, name="gfx950", lds_bytes=160 * KIB, lds_bytes_per_clock=256, cus_per_chiplet=32
        ),
        replace(_RDNA1, name="gfx1010", has_dot2=False),
        *(replace(_RDNA1, name=name) for name in ("gfx1011", "gfx1012")),
        *(replace(_RDNA2, name=f"gfx103{stepping}") for stepping in range(7)),
        *(replace(_RDNA3, name=f"gfx{n}") for n in (1102, 1103, 1150, 1152, 1153)),
        # Launch times as reported in ROCm's issues, for gfx1100, gfx1151 and gfx1201.
        *(replace(_RDNA3_LARGE, name=f"gfx{n}", launch_us=2.8) for n in (1100, 1101)),
        replace(_RDNA3_LARGE, name="gfx1151", launch_us=1.75),
        *(replace(_RDNA3_LARGE, name=f"gfx{n}", launch_us=2.1) for n in (1200, 1201)),
        # The test bench. Its LDS is held to what the largest AMD chip has.
        Architecture(
            "sm_90",
            *(32, 4, 16, 512, 8, 128),
            max_registers=255,
            lds_bytes=160 * KIB,
            issue_cycles=1,
            matrix_overlap=1,
            launch_us=1.2,
            vendor="nvidia",
        ),
    )
}

# LLVM also compiles for these rarer chips. Each takes the limits of the least of its generation.
RELATIVES = {
    **dict.fromkeys(("gfx801", "gfx802", "gfx805", "gfx810"), "gfx803"),
    **dict.fromkeys(("gfx902", "gfx904", "gfx909"), "gfx900"),
    "gfx1013": "gfx1010",
}
