"""Tests of the compiled C, which test_c_source.py runs in one process under the sanitisers.

The working folder has the bundles `small` and `awkward`, and `models.so` with the model.c of both.
"""

import ctypes
import hashlib
import itertools
import shutil
import zlib
from ctypes import byref, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from gfxtune_runtime.comparison import model_mismatch, scale_of
from gfxtune_runtime.dtypes import DTYPES
from tests import fake_hip, models
from tests.c_model import CError, Dtype, Model, Status, call
from tests.tuner.exporting.c_networks import IDS, LAYER, POSITIONS, TOKENS, assert_right, given

LIBRARY = ctypes.CDLL("./models.so")
LIBRARY.hipInit(0)
HIP = fake_hip.runtime


def load(name="awkward", folder=None, device=-1):
    return Model(LIBRARY, name, folder or Path(name), device)


def held():
    objects = [kind for kind, _ in HIP.objects.values() if kind in ("stream", "module")]
    return len(HIP.memory), len(objects), c_int.in_dll(LIBRARY, "held").value


@pytest.fixture
def nothing_leaks():
    before = held()
    yield
    assert held() == before


@pytest.fixture(scope="module")
def model():
    yield (loaded := load())
    loaded.destroy()


def test_two_models_in_one_program(model):
    small, network = load("small"), models.small_network()
    inputs = models.random_inputs(network)
    models.assert_close(small(inputs), models.onnx_runtime(network, inputs))
    assert_right(model(given()), given())
    small.destroy()


def test_the_shapes_choose_the_kernels(model):
    for number, inputs in [(1, given(ids=(5, TOKENS - 2))), (0, given())]:
        assert_right(model(inputs, number), inputs)
    assert not model.function("signature")(c_size_t(2))


def test_a_run_neither_waits_nor_allocates_and_can_be_captured(model):
    stream, graph, replay = c_void_p(), c_void_p(), c_void_p()
    LIBRARY.hipStreamCreateWithFlags(byref(stream), 1)
    tensors = model.tensors(0, given())
    before = held(), HIP.launches
    LIBRARY.hipStreamBeginCapture(stream, 0)
    model.run(tensors, stream)
    LIBRARY.hipStreamEndCapture(stream, byref(graph))
    assert (held(), HIP.launches) == before
    LIBRARY.hipGraphInstantiateWithFlags(byref(replay), graph, c_size_t(0))
    LIBRARY.hipGraphLaunch(replay, stream)
    model.wait(stream)
    assert_right(tensors.results(), given())
    with pytest.raises(CError, match=r"HIP_FAILED: hipModuleLaunchKernel failed: .*\(400\)"):
        model.run(tensors, graph)


def test_an_output_that_is_an_input_may_stay_where_it_is(model):
    tensors = model.tensors(0, given())
    tensors.outputs[3].data = tensors.inputs[1].data
    model.run(tensors)
    model.wait()
    assert_right(tensors.results(), given())


@pytest.mark.parametrize(
    ("inputs", "parts"),
    [
        (given(ids=(1, 2, TOKENS)), [f"'{IDS}' holds the index {TOKENS} at element 2", LAYER]),
        (given(ids=(-TOKENS - 1, 2, 3)), [f"index {-TOKENS - 1} at element 0"]),
        (given(ids=(1, 2**32, 3)), [f"index {2**32} at element 1"]),
        (given(start=POSITIONS - 2), ["computes from input 'start' is out of range", "places"]),
    ],
)
def test_an_index_out_of_range(model, inputs, parts):
    with pytest.raises(CError, match="INDEX_OUT_OF_RANGE") as caught:
        model(inputs)
    assert all(part in str(caught.value) for part in parts)
    assert_right(model(given()), given())


@pytest.mark.parametrize(
    ("which", "field", "value", "message"),
    [
        (lambda t: t, "input_count", lambda t: 2, "3 inputs and 4 outputs, but was given 2 and 4"),
        (lambda t: t, "outputs", lambda t: None, "but was given 3 and 0"),
        (lambda t: t.inputs[0], "dtype", lambda t: 5, r"are int32 \[3\].* or int64 \[2\]"),
        (lambda t: t.inputs[0], "shape", lambda t: (c_int64 * 1)(7), r"are int64 \[7\], int64"),
        (lambda t: t.inputs[0], "shape", lambda t: None, r"are int64 \[\]"),
        (lambda t: t.inputs[1], "name", lambda t: b"y", "'y' .* in the place of input 'start'"),
        (lambda t: t.inputs[1], "data", lambda t: None, "input 'start' must lie on the GPU"),
        (lambda t: t.outputs[0], "rank", lambda t: 1, r"'y' must be float32 \[3, 4\], but .*\[3\]"),
        (lambda t: t.outputs[0], "bytes", lambda t: 47, "'y' needs 48 bytes, but has 47"),
        (lambda t: t.outputs[0], "data", lambda t: t.outputs[0].data + 4, "multiple of 16"),
        (lambda t: t.outputs[0], "data", lambda t: t.inputs[1].data, "'y' overlaps 'start'"),
        (lambda t: t.outputs[2], "data", lambda t: t.outputs[0].data + 32, "'half' overlaps 'y'"),
    ],
)
def test_wrong_tensors_are_refused_before_any_launch(model, which, field, value, message):
    tensors = model.tensors(0, given())
    setattr(which(tensors), field, value(tensors))
    with pytest.raises(CError, match=f"BAD_ARGUMENT: .*{message}"):
        model.run(tensors)
    assert model.function("run")(model.handle, byref(tensors), None, None) == Status.BAD_ARGUMENT
    assert not HIP.queue


def test_null_pointers(model):
    handle = c_void_p(1)
    for name, *args in [
        ("create", None, -1, byref(handle)),
        ("create", b"awkward", -1, None),
        ("run", None, None, None),
        ("run", model.handle, None, None),
        ("wait", None, None),
    ]:
        with pytest.raises(CError, match=r"BAD_ARGUMENT: .* NULL"):
            call(model.function(name), *args)
    assert handle.value is None
    assert model.function("device")(None) == -1
    model.function("destroy")(None)


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("pattern", ["*/*.hsaco", "2_*/self-check.npz", "weights.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        flip_last_byte,
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes() + b"\0"),
        Path.unlink,
    ],
)
def test_a_file_that_is_not_the_exported_one(nothing_leaks, tmp_path, pattern, damage):
    folder = shutil.copytree("awkward", tmp_path / "bundle")
    for path in folder.glob(pattern):
        damage(path)
    with pytest.raises(CError, match=f"BAD_FILE: .*{Path(pattern).suffix}"):
        load(folder=folder)


def test_the_device_is_chosen_by_architecture_and_the_threads_own_stays(monkeypatch):
    monkeypatch.setattr(HIP, "devices", [fake_hip.RX7900, fake_hip.MI210])
    with pytest.raises(CError, match=r"NO_DEVICE: .* for gfx90a, but device 0 is gfx1100$"):
        load(device=0)
    for device in (2, -2):
        with pytest.raises(CError, match=f"NO_DEVICE: there is no device {device}: HIP lists 2"):
            load(device=device)
    loaded, devices, enqueue = load(), set(), HIP.enqueue
    monkeypatch.setattr(HIP, "enqueue", lambda *args: devices.add(HIP.device) or enqueue(*args))
    assert_right(loaded(given()), given())
    assert (loaded.function("device")(loaded.handle), devices) == (1, {1})
    loaded.destroy()
    assert HIP.device == 0
    monkeypatch.setattr(HIP, "devices", [])
    with pytest.raises(CError, match="NO_DEVICE: no usable AMD GPU"):
        load()


@pytest.mark.parametrize("fault", ["wrong", "nan"])
def test_wrong_results_fail_the_self_check(nothing_leaks, monkeypatch, fault):
    monkeypatch.setitem(HIP.settings, "always", fault)
    with pytest.raises(CError, match=r"SELF_CHECK_FAILED: .* in 'y', \d+ of 12 elements are wrong"):
        load()


def test_each_allocation_on_the_host_may_fail(nothing_leaks):
    for successes in itertools.count():
        c_int.in_dll(LIBRARY, "allocations_left").value = successes
        try:
            load().destroy()
            break
        except CError as error:
            assert str(error) == "OUT_OF_MEMORY: the host is out of memory"
    c_int.in_dll(LIBRARY, "allocations_left").value = -1
    assert successes > 5


@pytest.mark.parametrize(
    "function",
    [
        *("hipGetDevice", "hipGetDevicePropertiesR0600", "hipStreamCreateWithFlags", "hipMalloc"),
        *("hipHostMalloc", "hipModuleLoadData", "hipModuleGetFunction", "hipMemcpyHtoDAsync"),
        *("hipModuleLaunchKernel", "hipMemcpyDtoHAsync", "hipStreamQuery"),
    ],
)
def test_each_call_of_hip_may_fail(nothing_leaks, monkeypatch, function):
    monkeypatch.setattr(HIP, function, lambda *args: fake_hip.require(False, 2))
    with pytest.raises(CError, match=f"OUT_OF_MEMORY: {function} failed"):
        load()


def test_a_gpu_that_never_finishes(monkeypatch):
    loaded = load()
    monkeypatch.setitem(HIP.settings, "stuck", True)
    monkeypatch.setattr(deadline_s := c_double.in_dll(LIBRARY, "deadline_s"), "value", 0.01)
    with pytest.raises(CError, match=f"TIMED_OUT: .* after {deadline_s.value} s"):
        loaded(given())
    loaded.destroy()  # The double would abort on a hipFree.


def test_checksums_are_pythons():
    LIBRARY.test_checksums.restype = ctypes.c_uint32
    sha256 = ctypes.create_string_buffer(65)
    for size in range(200):
        data = np.random.default_rng(size).bytes(size)
        assert LIBRARY.test_checksums(data, c_size_t(size), sha256) == zlib.crc32(data)
        assert sha256.value.decode() == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_is_numpys(dtype):
    LIBRARY.test_rounded_to.restype = c_double
    with np.errstate(all="ignore"):
        exact = np.arange(0, 1 << 16, 93, np.uint16)
        below, above = (bits.view(DTYPES[dtype]).astype(float) for bits in (exact, exact + 1))
        ties = np.append((below + above) / 2, 65520)
        values = np.concatenate([below, ties, ties * (1 + 1e-12), ties * (1 - 1e-6)])
        wanted = values.astype(DTYPES[dtype]).astype(float)
    rounded = [LIBRARY.test_rounded_to(Dtype[dtype], c_double(value)) for value in values]
    np.testing.assert_array_equal(rounded, wanted)


def spoiled(random, dtype, tolerance):
    """A reference, and a result that is near one of the limits of the comparison."""
    size = random.choice(
        [0, 1, 63, 64, 500, 4000, 40_000], p=[0.02, 0.1, 0.2, 0.2, 0.2, 0.25, 0.03]
    )
    reference = random.normal(size=size) * random.choice([1e-6, 1, 100, 2e4])
    slack = tolerance * (np.abs(reference) + scale_of(reference))
    result = reference + slack * random.uniform(-1, 1, size) * random.choice([0, 0.1, 0.42, 0.45])
    for place in random.integers(size, size=random.integers(4)) if size else ():
        special = random.choice([np.nan, np.inf, -np.inf, -3e4, 0])
        result[place] += slack[place] * random.choice([0.9, 1.1, -4.5, 5.5, 1000])
        for array in (result, reference):
            if random.random() < 0.15:
                array[place] = special
    return result.astype(dtype), reference.astype(dtype)


def common_verdict(result, reference, tolerance, outliers):
    """The Python runtime's, which the C code must share."""
    with np.errstate(all="ignore"):
        mismatch = model_mismatch(result, reference, tolerance, outliers)
    numbers = map(c_double, (scale_of(reference), tolerance, outliers))
    data = result.tobytes(), reference.tobytes()
    status = LIBRARY.test_compare(*data, Dtype[result.dtype.name], c_size_t(result.size), *numbers)
    assert status == (Status.SELF_CHECK_FAILED if mismatch else Status.OK), mismatch
    return mismatch


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_verdicts_are_those_of_the_python_runtime(dtype):
    random, verdicts = np.random.default_rng(0), set()
    for _ in range(300 if "float" in dtype else 100):
        tolerance, outliers = random.choice([1e-3, 3e-2]), random.choice([0, 1 / 2000])
        with np.errstate(all="ignore"):
            result, reference = spoiled(random, DTYPES[dtype], tolerance)
        mismatch = common_verdict(result, reference, tolerance, outliers)
        verdicts.add(mismatch and "average" in mismatch)
    assert verdicts == ({None, False, True} if "float" in dtype else {None, False})


@pytest.mark.parametrize(("misses", "passes"), [(2, True), (3, False)])
def test_only_so_many_results_may_miss_narrowly(misses, passes):
    reference, result = np.ones((2, 4000), np.float32)
    result[:misses] += 4e-3
    assert (common_verdict(result, reference, 1e-3, 0) is None) == passes
