import shutil

import pytest

from hwparams.kfd import read_kfd
from hwparams.products import UnknownGpuError
from hwparams.report import Report, default_index, profile, profiles
from hwparams.rocminfo import read_rocminfo

KIB, MIB = 1 << 10, 1 << 20
ROCMINFO = {
    "gfx1030_rx6900xt": [("gfx1030", 80, 32, 2660, 128 * MIB)],
    "gfx1100_rx7900gre": [("gfx1100", 80, 32, 1927, 64 * MIB)],
    "gfx1201_rx9070xt": [("gfx1201", 64, 32, 2460, 64 * MIB)],
    "gfx803_rx580": [("gfx803", 36, 64, 1411, 2 * MIB)],
    "gfx900_x2": [("gfx900", 64, 64, 1600, 4 * MIB)] * 2,
    "gfx908_mi100_plus_igpu_gfx1036": [
        ("gfx908", 120, 64, 1502, 8 * MIB),
        ("gfx1036", 2, 32, 2200, 256 * KIB),
    ],
    "gfx908_x4": [("gfx908", 120, 64, 1502, 8 * MIB)] * 4,
    "gfx90a_x8": [("gfx90a", 104, 64, 1700, 8 * MIB)] * 8,
    "gfx942_mi300x_x4": [("gfx942", 304, 64, 2100, 256 * MIB)] * 4,
}
KFD = {
    "cpu_node": [],
    "gfx1201": [("gfx1201", 64, 32, 2400, 64 * MIB)],
    "gfx900_old_kernel": [("gfx900", 64, 64, 1500, 4 * MIB)],
    "gfx90a_mi210": [("gfx90a", 104, 64, 1700, 8 * MIB)],
    "gfx942_mi300x_cpx": [("gfx942", 38, 64, 2100, 256 * MIB)],
    "gfx942_mi300x_spx": [("gfx942", 304, 64, 2100, 256 * MIB)],
    "gfx950_mi350x": [("gfx950", 256, 64, 2200, 256 * MIB)],
}
AS_SAVED = {
    "clean": lambda text: text.encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "terminal": lambda text: (
        f"\x1b[01;32mzo\xeb@box\x1b[00m:~$ cat it\n{text}\nzo\xeb@box:~$ ".encode()
    ),
    "web page": lambda text: text.replace("  ", "\xa0 ").encode(),
    "quoted": lambda text: "".join(f"> {line}\n" for line in text.splitlines()).encode(),
    "unindented": lambda text: "\n\n".join(" ".join(x.split()) for x in text.splitlines()).encode(),
}
AGENT = """
*******
Agent {number}
*******
  Name:                    {arch}
  Marketing Name:          {name}
  Compute Unit:            {units}
  Workgroup Max Size:      1024(0x400)
"""


def summary(gpus):
    return [
        (g.arch.name, g.compute_units, g.arch.wave_size, g.clock_mhz, g.cache_bytes) for g in gpus
    ]


@pytest.mark.parametrize("form", AS_SAVED)
def test_every_recorded_report_reads_right(recorded, tmp_path, form):
    for folder, expected, read in (("rocminfo", ROCMINFO, read_rocminfo), ("kfd", KFD, read_kfd)):
        for path in (recorded / folder).iterdir():
            (tmp_path / "saved").write_bytes(AS_SAVED[form](path.read_text()))
            gpus = read(tmp_path / "saved")
            assert summary(gpus) == expected[path.stem], path
            assert gpus == read(path)
            for gpu in gpus:
                assert gpu.arch.lds_bytes == (160 if gpu.arch.name == "gfx950" else 64) * KIB
                assert gpu.sources["lds_bytes"] == gpu.sources["wave_size"] == folder


def test_a_topology_folder_is_read_in_node_order(recorded, tmp_path):
    for node, name in ((0, "cpu_node"), (2, "gfx1201"), (10, "gfx90a_mi210")):
        (tmp_path / "nodes" / str(node)).mkdir(parents=True)
        shutil.copy(
            recorded / "kfd" / f"{name}.properties", tmp_path / "nodes" / str(node) / "properties"
        )
    for folder in (tmp_path, tmp_path / "nodes"):
        assert [gpu.arch.name for gpu in read_kfd(folder)] == ["gfx1201", "gfx90a"]


def test_a_partition_has_its_share_of_the_chip(recorded):
    (part,), (whole,) = (
        read_kfd(recorded / "kfd" / f"gfx942_mi300x_{m}.properties") for m in ("cpx", "spx")
    )
    assert (part.chiplets, whole.chiplets) == (1, 8)
    assert part.memory_gbps == pytest.approx(whole.memory_gbps / 8, abs=1)
    assert part.l2_bytes == 4 * MIB


@pytest.mark.parametrize("order", [1, -1])
def test_the_default_is_the_discrete_gpu(tmp_path, order):
    agents = [("gfx1036", "AMD Radeon Graphics", 2), ("gfx1100", "", 96)][::order]
    text = "".join(
        AGENT.format(number=n, arch=a, name=m, units=u) for n, (a, m, u) in enumerate(agents)
    )
    (tmp_path / "saved").write_text(text)
    gpus = read_rocminfo(tmp_path / "saved")
    assert gpus[default_index(gpus)].arch.name == "gfx1100"


def test_a_value_that_cannot_be_right_comes_from_the_table():
    values = {"compute_units": 60, "registers_per_block": 0, "wave_size": 0, "lds_bytes": 1 << 30}
    gpu = profile(Report("hip", "gfx906:xnack-", "Vega 20", values))
    assert (gpu.registers_per_block, gpu.arch.wave_size, gpu.arch.lds_bytes) == (65536, 64, 65536)
    assert gpu.sources["registers_per_block"] == "table (hip says 0)"
    assert gpu.sources["compute_units"] == "hip"


def test_reported_registers_limit_nothing():
    few, many = (
        profile(Report("hip", "gfx906", "", {"registers_per_block": n})) for n in (16384, 131072)
    )
    assert few.arch == many.arch


def test_a_rare_chip_gets_a_cautious_profile():
    gpu = profile(Report("hip", "gfx1013", "BC-250", {"compute_units": 24, "clock_mhz": 1900}))
    assert (gpu.arch.name, gpu.arch.wave_size, gpu.compute_units) == ("gfx1013", 32, 24)
    assert not gpu.arch.has_dot2
    assert gpu.sources["memory_gbps"] == "cautious guess"


@pytest.mark.parametrize("arch", ["gfx1250", "gfx1310", "gfx940", "gfx1037", "gfx701"])
def test_a_chip_that_we_cannot_compile_for_is_refused(arch):
    with pytest.raises(UnknownGpuError, match=f"{arch}.*cannot compile"):
        profile(Report("hip", f"{arch}:xnack-", "", {"compute_units": 64}))


def test_it_hides_no_other_card_but_an_integrated_gpu_does_not_stand_in_for_it():
    unknown, card, integrated = (
        Report("hip", arch, "", {}) for arch in ("gfx1250", "gfx1100", "gfx1036")
    )
    assert list(profiles([unknown, integrated, card])) == [1, 2]
    with pytest.raises(UnknownGpuError, match="gfx1250"):
        profiles([unknown, integrated])


@pytest.mark.parametrize(
    ("arch", "units", "l2_mib"),
    [("gfx942", 304, 32), ("gfx942", 152, 16), ("gfx942", 76, 8), ("gfx942", 38, 4),
     ("gfx942", 228, 24), ("gfx950", 128, 16), ("gfx950", 64, 8)],
)  # fmt: skip
def test_l2_is_that_of_all_chiplets_whichever_is_reported(arch, units, l2_mib):
    for reported_mib in (4, l2_mib):
        values = {"compute_units": units, "l2_bytes": reported_mib * MIB}
        assert profile(Report("hip", arch, "", values)).l2_bytes == l2_mib * MIB


@pytest.mark.parametrize(("memory_mib", "gbps"), [(0, 960), (24560, 960), (46064, 864)])
def test_cards_with_one_chip_and_no_name_are_told_apart_by_their_memory(memory_mib, gbps):
    values = {"compute_units": 96, "clock_mhz": 2371, "memory_mib": memory_mib}
    assert profile(Report("hip", "gfx1100", "AMD Radeon Graphics", values)).memory_gbps == gbps


@pytest.mark.parametrize(
    ("text", "reason"), [("", "no AMD GPU"), ("Agent 2\n  Name:  gfx906\n  Uuid: x", "ends before")]
)
def test_a_useless_rocminfo_is_refused(tmp_path, text, reason):
    (tmp_path / "saved").write_text(text)
    with pytest.raises(UnknownGpuError, match=reason):
        read_rocminfo(tmp_path / "saved")
