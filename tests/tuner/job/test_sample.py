"""`--inputs`: real inputs give the shapes and decide the precision, and stay the user's own."""

import json

import numpy as np
import pytest

import tuner
from tests import models
from tests.models import normal, parsed
from tuner.arrays import read_arrays
from tuner.choices import Choices
from tuner.errors import InputError
from tuner.frontend.onnx_model import bind_shapes
from tuner.frontend.onnx_sample import fitted, with_sample_shapes
from tuner.frontend.sample import Sample


def overflows_on_large_inputs():
    weights = {"w": normal(16, 16, scale=10), "v": normal(16, 16, scale=1e-3, seed=1)}
    model = parsed(
        "a = MatMul(x, w) r = Relu(a) y = MatMul(r, v)", {"x": normal(1, 1, 16)}, weights
    )
    model.graph.ClearField("value_info")
    for value in (*model.graph.input, *model.graph.output):
        batch, tokens, _ = value.type.tensor_type.shape.dim
        batch.dim_param, tokens.dim_param = "batch", "tokens"
    return model


def test_a_sample_decides_once_and_is_stored_nowhere(gfxtune):
    folder, model = gfxtune.folder, overflows_on_large_inputs()
    models.saved(model, folder)
    x = normal(2, 5, 16, scale=5e3)
    np.savez(folder / "sample.npz", x=x.astype(np.float64))
    choices = "--target", "mi210", "--dtype", "fp16", "--trials", 2
    said = gfxtune("tune", "model.onnx", "--inputs", "sample.npz", *choices).stderr
    assert "on the sample: the result 'r' of MatMul at 'a'" in said
    assert "Warning" not in said
    (folder / "sample.npz").unlink()

    gfxtune("resume", "--trials", 1)
    gfxtune("export", "bundle")
    wanted = models.onnx_runtime(model, {"x": x})
    models.assert_close(tuner.load(folder / "bundle", cpu=True)(x=x), wanted, 1e-2)
    for path in (path for path in folder.rglob("*") if path.is_file()):
        assert x[0, 0, :4].tobytes() not in path.read_bytes(), path

    schedules = folder / "bundle" / "schedules.json"
    assert json.loads(schedules.read_text())["kept_in_fp32"]["tensors"] == ["r"]
    tuner.tune(folder / "model.onnx", schedules=schedules, log=folder / "other.db")
    tuner.export(folder / "rebuilt", log=folder / "other.db")
    models.assert_close(tuner.load(folder / "rebuilt", cpu=True)(x=x), wanted, 1e-2)


def test_what_a_sample_shows_holds_for_other_shapes_and_another_compiler(tmp_path, monkeypatch):
    model, log = overflows_on_large_inputs(), tmp_path / "log.db"
    choices = {"target": "mi210", "dtype": "fp16", "trials": 2, "shapes": {"x": [3, 7, 16]}}
    sample = {"x": normal(1, 5, 16, scale=5e3)}
    tuner.tune(models.saved(model, tmp_path), inputs=sample, log=log, **choices)
    for module in ("job", "lifecycle", "workload"):
        monkeypatch.setattr(f"tuner.job.{module}.compiler_identity", lambda: "a later release")
    tuner.export(tmp_path / "bundle", log=log)
    inputs = {"x": normal(3, 7, 16, scale=5e3)}
    results = tuner.load(tmp_path / "bundle", cpu=True)(**inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs), 1e-2)


def lookup():
    net = models.Builder()
    ids, mask = (net.input(name, ["batch", "tokens"], "int32") for name in ("ids", "mask"))
    return net.model(y=net("Mul", net("Gather", net.weight([50]), ids), net("Cast", mask, to=1)))


def test_a_shape_that_is_given_wins_and_the_sample_fills_in_the_rest():
    sample = Sample.of({"mask": np.ones((1, 9), bool), "ids": [list(range(9))]})
    sample = fitted(sample, lookup())
    assert with_sample_shapes(Choices(), sample, lookup()).shapes == {
        "ids": [[1, 9]],
        "mask": [[1, 9]],
    }
    options = with_sample_shapes(Choices(shapes={"ids": [[2, 4], [8, 4]]}), sample, lookup())
    assert options.shapes["mask"] == [[2, 4], [8, 4]]
    assert bind_shapes(lookup(), options.variants[1])[0] == {"ids": (8, 4), "mask": (8, 4)}


ONES = np.ones((1, 4), np.int64)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"ids": ONES}, "the model takes ids, mask, but the sample holds ids"),
        ({"arr_0": ONES, "arr_1": ONES}, "but the sample holds arr_0, arr_1"),
        ({"ids": ONES[0], "mask": ONES}, "does not fit the model: input 'ids' is batchxtokens"),
        ({"ids": ONES, "mask": ONES[:, :2]}, "'tokens' cannot be both 4 and 2"),
        ({"ids": ONES * 2**40, "mask": ONES}, "'ids' holds 1099511627776, which is no int32"),
        ({"ids": ONES / 2, "mask": ONES}, "'ids' holds 0.5, which is no int32"),
        ({"ids": ONES * 50, "mask": ONES}, "'ids' gives Gather at 'v0' an index outside"),
        ({"ids": [["a"]], "mask": ONES}, "'ids' must hold numbers"),
        ({"ids": [[1], [1, 2]], "mask": ONES}, "'ids' is not an array"),
        ([ONES, ONES], "arrays by name or an .npz file, not a list"),
        ("missing.npz", "cannot read missing.npz"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(sample, message, tmp_path):
    with pytest.raises(InputError, match=message):
        path, log = models.saved(lookup(), tmp_path), tmp_path / "log.db"
        tuner.tune(path, inputs=sample, target="mi210", trials=1, log=log)


def test_arrays_are_read_however_numpy_saved_them(tmp_path):
    x = normal(3, 4).astype("bfloat16")
    np.savez_compressed(tmp_path / "a.npz", x=x, turned=np.asfortranarray(x.astype(">f4")))
    for array in read_arrays(tmp_path / "a.npz").values():
        np.testing.assert_array_equal(array.astype("f"), x.astype("f"))
    np.save(tmp_path / "lone.npy", x)
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    for name in ("lone.npy", "pickled.npz"):
        with pytest.raises(InputError, match=r"as an \.npz file"):
            read_arrays(tmp_path / name)
