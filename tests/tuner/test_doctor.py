import os

import pytest

from tuner.doctor import examine

HEALTHY = {
    "dev/kfd": "",
    "proc/cmdline": "quiet iommu=pt",
    "sys/class/iommu/ivhd0": "",
    "sys/module/amdgpu/parameters/cwsr_enable": "1\n",
    "sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\n",
    "sys/class/kfd/kfd/topology/nodes/1/properties": "simd_count 416\n",
}


@pytest.fixture
def findings(gfxtune, rocm, monkeypatch):
    def on(files=(), environment=(), **settings):
        for name, text in (HEALTHY | dict(files)).items():
            if text is not None:
                (gfxtune.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (gfxtune.folder / name).write_text(text)
        gfxtune.with_gpu(rocm[6], blocking_calls=True, **settings)
        for name, value in (gfxtune.environment | dict(environment)).items():
            monkeypatch.setenv(name, value)
        found = examine(gfxtune.folder)
        assert all(finding.fix for finding in found)
        return {finding.check: finding.message for finding in found}

    return on


def test_a_healthy_machine_has_no_findings(findings):
    # A busy test machine can stall a wait for real.
    assert set(findings()) <= {"host-wait"}


@pytest.mark.parametrize(
    ("set_up", "check", "detail"),
    [
        ({"environment": {"ROCM_PATH": "/nonexistent"}}, "hip-library", "/nonexistent/lib"),
        ({"files": {"dev/kfd": None}}, "kfd", "does not exist"),
        ({"environment": {"ROCR_VISIBLE_DEVICES": ""}}, "visible-devices", "sees 0 of the 1"),
        ({"environment": {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}}, "gfx-override", "10.3.0"),
        ({"files": {"proc/cmdline": "quiet amd_iommu=on"}}, "iommu", "iommu=pt"),
        ({"files": {"sys/module/amdgpu/parameters/cwsr_enable": "0\n"}}, "cwsr", "save/restore"),
        (
            {"files": {"sys/class/kfd/kfd/proc/77/pasid": "", "proc/77/comm": "ollama\n"}},
            "other-process",
            "77 (ollama)",
        ),
        ({"stall_s": 0.006}, "host-wait", " ms"),
    ],
)
def test_each_problem_is_named(findings, set_up, check, detail):
    assert detail in findings(**set_up)[check]


def test_wsl2_needs_no_kfd(findings):
    assert "kfd" not in findings(files={"dev/kfd": None, "dev/dxg": ""})


def test_a_kfd_that_this_user_may_not_open_is_named(findings, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert "may not open" in findings()["kfd"]
