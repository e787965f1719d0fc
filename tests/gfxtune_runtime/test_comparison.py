"""Each comparison, with a planted fault that it must catch."""

import numpy as np
import pytest

from gfxtune_runtime.comparison import TIPPED_SHARE, Expected, model_mismatch
from tests import models
from tests.test_amdgpu import tuned_and_checked
from tuner.checking.tolerances import MODEL_TOLERANCES, SELF_CHECK_TOLERANCES, SENSITIVE_SHARE
from tuner.errors import GfxtuneError
from tuner.peers.comparison import Job

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

REFERENCE = np.random.default_rng(0).normal(size=700_000)
SMALL = REFERENCE[:10_000]
LOOSEST = max(SELF_CHECK_TOLERANCES.values())


@pytest.mark.parametrize("position", [0, 300_001, 699_999])
@pytest.mark.parametrize("wrong", [np.nan, np.inf, 7.0])
def test_one_wrong_element_fails(position, wrong):
    result = REFERENCE.astype("f")
    result[position] = wrong
    assert list(Expected(REFERENCE, 1e-4, "float32").wrong_elements(result)) == [position]
    assert f"element {position} is" in model_mismatch(result, REFERENCE, LOOSEST)


@pytest.mark.parametrize(("share", "wrong"), [(0.98, 0), (1.02, 700_000)])
def test_the_bound_is_relative_to_the_element_and_the_rms(share, wrong):
    slack = 1e-4 * (np.abs(REFERENCE) + np.sqrt(np.mean(REFERENCE**2)))
    result = (REFERENCE + share * slack).astype("f")
    assert Expected(REFERENCE, 1e-4, "float32").wrong_elements(result).size == wrong


def test_a_nan_or_an_infinity_is_right_only_where_it_is_expected():
    expected = Expected(np.array([np.nan, np.inf, -np.inf, 1.0]), 1e-4, "float32")
    assert expected.wrong_elements(np.float32([np.nan, np.inf, -np.inf, 1])).size == 0
    assert list(expected.wrong_elements(np.float32([0, 1e38, np.inf, 1]))) == [0, 1, 2]


def test_integers_must_be_exact():
    expected = Expected(np.array([2**60, 5]), 1e-4, "int64")
    assert list(expected.wrong_elements(np.array([2**60 + 1, 5]))) == [0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_storing_in_16_bits_may_round_once_and_no_more(dtype):
    reference = np.concatenate([SMALL, SMALL * 1e-6])
    expected, result = Expected(reference, 1e-4, dtype), reference.astype(dtype)
    assert expected.wrong_elements(result).size == 0
    two_steps_off = (result.view(np.uint16) + 2).view(dtype)
    assert set(np.flatnonzero(abs(reference) > 1)) <= set(expected.wrong_elements(two_steps_off))


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo("f").min, -np.inf])
def test_masked_scores_do_not_hide_the_others(mask):
    reference = np.where(np.arange(SMALL.size) % 3, mask, SMALL)
    result = reference.astype("f")
    assert model_mismatch(result, reference, 1e-3) is None
    result[::3] = 0
    assert model_mismatch(result, reference, 1e-3)


@pytest.mark.parametrize("outliers", [0, TIPPED_SHARE, SENSITIVE_SHARE])
@pytest.mark.parametrize("tolerance", [*MODEL_TOLERANCES.values(), LOOSEST])
@pytest.mark.parametrize("factor", [0, 0.72, 0.92])
def test_a_scaled_result_fails_in_every_precision(factor, tolerance, outliers):
    assert model_mismatch((SMALL * factor).astype("f"), SMALL, tolerance, outliers)


@pytest.mark.parametrize("outliers", [TIPPED_SHARE, SENSITIVE_SHARE])
def test_an_outlier_may_be_far_off_but_never_a_nan(outliers):
    result = SMALL.astype("f")
    result[5] = 100
    assert model_mismatch(result, SMALL, 1e-3, outliers) is None
    result[5] = np.nan
    assert "element 5 is nan" in model_mismatch(result, SMALL, 1e-3, outliers)


@pytest.mark.parametrize("tolerance", [*SELF_CHECK_TOLERANCES.values(), 0.3])
def test_a_peer_must_do_the_same_work(tolerance):
    job = Job("model.onnx", "bfloat16", {}, {"y": SMALL.astype("f")}, tolerance)
    job.require_same_work("PyTorch", {"y": (SMALL * (1 + 1e-4)).astype("f")})
    for factor in (0, 0.72):
        with pytest.raises(GfxtuneError, match="PyTorch computes 'y' differently"):
            job.require_same_work("PyTorch", {"y": (SMALL * factor).astype("f")})


def test_the_self_test_of_a_strategy_fails_if_another_took_its_place(tmp_path):
    with pytest.raises(AssertionError, match="matrix won no task"):
        model = models.gemm(8, 16, 16)
        tuned_and_checked(model, tmp_path, 1e-4, target="gfx906", strategy="matrix", trials=1)
