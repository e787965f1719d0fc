import pytest

from hwparams.architectures import ARCHITECTURES
from hwparams.products import PRODUCTS, UnknownGpuError, find_product


@pytest.mark.parametrize(
    ("name", "product"),
    [
        ("gfx90a", "mi210"),
        ("GFX90A", "mi210"),
        ("gfx90a:sramecc+:xnack-", "mi210"),
        ("MI300X", "mi300x"),
        ("AMD Instinct MI300X", "mi300x"),
        ("RX 7900 XTX", "rx-7900-xtx"),
        (" Radeon RX 7900 XT ", "rx-7900-xt"),
        ("7900xtx", "rx-7900-xtx"),
        ("R9 Nano", "r9-nano"),
        ("AMD Radeon AI PRO R9700", "r9700"),
        ("Radeon PRO W7900", "w7900"),
        ("AMD Radeon PRO W7800 48GB", "w7800-48gb"),
        ("RX 9070 GRE", "rx-9070-gre"),
        ("9060", "rx-9060"),
        ("Radeon 8050S Graphics", "radeon-8050s"),
        ("Strix Halo", "radeon-8060s"),
        ("gfx1010:xnack-", "rx-5700-xt"),
    ],
)
def test_names_are_understood_however_spelled(name, product):
    assert find_product(name) == PRODUCTS[product]


@pytest.mark.parametrize(("name", "nearest"), [("gfx9999", "gfx9"), ("mi300", "mi300x")])
def test_an_unknown_name_is_refused_with_the_nearest(name, nearest):
    with pytest.raises(UnknownGpuError, match=f"{name}.*nearest.*{nearest}"):
        find_product(name)


def test_every_architecture_can_be_named():
    assert [find_product(name).arch.name for name in ARCHITECTURES] == list(ARCHITECTURES)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("r9-nano", 8.19), ("mi100", 23.1), ("mi210", 45.3), ("mi300x", 163.4), ("rx-7900-xtx", 61.4)],
)
def test_the_tables_give_the_published_fp32_peak(name, tflops):
    gpu = PRODUCTS[name]
    peak = 2 * gpu.arch.fma_per_cu_clock * gpu.compute_units * gpu.clock_mhz / 1e6
    assert peak == pytest.approx(tflops, rel=0.005)
