import os
from pathlib import Path

import pytest

from hwparams.products import PRODUCTS
from tests import models
from tuner.compiler import cache
from tuner.compiler.utilities import compile_eviction
from tuner.job import worker_side
from tuner.search.candidates import Candidates


@pytest.fixture(scope="module")
def kernel():
    return compile_eviction(PRODUCTS["mi50"], 1 << 20)


def files():
    return set(Path(os.environ["XDG_CACHE_HOME"]).glob("gfxtune/kernels/*"))


def test_a_candidate_is_compiled_once_for_each_gpu(monkeypatch):
    task, gpu = models.main_task(models.gemm(40, 64, 48)), PRODUCTS["mi50"]
    candidates = Candidates(task, gpu)
    cases = (gpu, candidates[0]), (gpu, candidates[1]), (PRODUCTS["mi100"], candidates[0])
    first = [worker_side.compile_and_estimate(task, *case) for case in cases]
    assert len(files()) == len(cases)
    monkeypatch.setattr(worker_side, "compile_candidate", lambda *_: pytest.fail("compiled again"))
    assert [worker_side.compile_and_estimate(task, *case) for case in cases] == first


@pytest.mark.parametrize("length", [0, 100])
def test_a_torn_file_is_replaced(kernel, length):
    cache.cached("key", lambda: kernel)
    (path,) = files()
    path.write_bytes(path.read_bytes()[:length])
    assert cache.cached("key", lambda: kernel) == kernel
    assert path.read_bytes() == kernel.to_bytes()


def test_a_cache_that_cannot_be_written_is_done_without(kernel, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert cache.cached("key", lambda: kernel) == kernel


def test_trimming_keeps_what_was_used_last(kernel):
    for key in "abc":
        cache.cached(key, lambda: kernel)
    for path in files():
        os.utime(path, (0, 0))
    cache.cached("b", pytest.fail)
    cache.trim(len(kernel.to_bytes()))
    assert len(files()) == 1
    assert cache.cached("b", pytest.fail) == kernel
