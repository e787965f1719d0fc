"""Models on the CPU among threads. Each case has a new process, where nothing is compiled yet."""

import threading

import numpy as np
import pytest

import tuner
from tests import models

MODEL = models.small_network()
PRELUDE = """
import sys, threading, numpy, tuner
from concurrent.futures import ThreadPoolExecutor
bundle, inputs = sys.argv[1], dict(numpy.load("in.npz"))
"""


@pytest.fixture
def python(gfxtune, tuned):
    np.savez(gfxtune.folder / "in.npz", **models.random_inputs(MODEL))
    return lambda script: gfxtune("-c", PRELUDE + script, tuned.folder / "bundle", python=True)


def test_several_models_called_at_once_share_one_runtime(python, gfxtune):
    script = """
import gc
from tuner.emulator import runtime
compiled, jit = [], runtime.jit
runtime.jit = lambda source: compiled.append("define ptr @cpu_fault" in source) or jit(source)
loaded = [tuner.load(bundle, cpu=True) for _ in range(3)]
with ThreadPoolExecutor(6) as threads:
    list(threads.map(lambda model: model(**inputs), loaded * 2))
    gc.collect()
    results = list(threads.map(lambda model: model(**inputs)["logits"], loaded * 2))
numpy.save("out.npy", results)
print(sum(compiled))"""
    assert python(script).stdout == "1\n"
    reference = models.onnx_runtime(MODEL, models.random_inputs(MODEL))
    for logits in np.load(gfxtune.folder / "out.npy"):
        models.assert_close({"logits": logits}, reference)


def test_closing_waits_for_a_call_under_way_and_refuses_later_ones(tuned):
    model, inputs = tuner.load(tuned.folder / "bundle", cpu=True), models.random_inputs(MODEL)
    closer = threading.Thread(target=model.close)

    class ClosesTheModel(np.ndarray):
        @property
        def shape(self):
            closer.start()
            return super().shape

    results = model(image=inputs["image"].view(ClosesTheModel))
    closer.join()
    models.assert_close(results, models.onnx_runtime(MODEL, inputs))
    with pytest.raises(tuner.GfxtuneError, match="closed"):
        model(**inputs)


def test_nothing_runs_between_calls_even_after_an_interrupt(python):
    script = """
from tuner.emulator.machine import CpuKernel
model = tuner.load(bundle, cpu=True)
print(threading.active_count())
launch = CpuKernel.launch
def interrupted(*_):
    raise KeyboardInterrupt
CpuKernel.launch = interrupted
try:
    model(**inputs)
except KeyboardInterrupt:
    print(threading.active_count())
CpuKernel.launch = launch
print(numpy.isfinite(model(**inputs)["logits"]).all())"""
    assert python(script).stdout.split() == ["1", "1", "True"]
