import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import tuner
from benchmarks.assembly import Assembly, declared
from tests import models
from tuner.errors import InputError
from tuner.exporting.folder import replacing

MODEL = models.small_network()


@pytest.fixture
def bundle(tuned, tmp_path):
    return shutil.copytree(tuned.folder / "bundle", tmp_path / "bundle")


def edit(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def with_check(**changes):
    check = {"buffer": "image", "low": 0, "high": 9, "inputs": ["image"], "layer": "", "extent": 10}
    return lambda manifest: manifest.update(index_checks=[check | changes])


def with_offsets(**offsets):
    return lambda manifest: manifest["arena"]["offsets"].update(offsets)


def moved_out_and_linked(file):
    file.symlink_to(file.rename(file.parent.parent / file.name))


def test_the_manifest_is_enough_to_run_the_model(bundle, llvm_tools):
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert [manifest[key] for key in ("format", "arch", "inputs", "outputs")] == [
        2,
        "gfx90a",
        ["image"],
        ["logits"],
    ]
    buffers, (weights,) = manifest["buffers"], map(load_file, bundle.glob("*.safetensors"))
    assert buffers["image"] == {"dtype": "float32", "shape": [1, 3, 16, 16], "role": "input"}
    declared_weights = {
        n: (b["dtype"], b["shape"]) for n, b in buffers.items() if b["role"] == "weight"
    }
    assert declared_weights == {name: (w.dtype.name, list(w.shape)) for name, w in weights.items()}
    ready = {"image", *weights}
    for launch in manifest["launches"]:
        code = (bundle / launch["code_object"]).read_bytes()
        assert declared(code)["kernarg_segment_size"] == 8 * len(launch["args"])
        assert declared(code)["max_flat_workgroup_size"] == launch["block"][0]
        assert (
            declared(code)["private_segment_fixed_size"] == Assembly(code).unguarded_barriers() == 0
        )
        assert "T.prim_func" in (bundle / launch["code_object"]).with_suffix(".tir").read_text()
        written = [launch["args"][place] for place in launch["output_args"]]
        assert set(launch["args"]) - ready <= set(written)
        assert launch["writes"] == written[0]
        ready.update(written)
    assert ready == set(buffers)


def test_it_gives_onnx_runtimes_result_call_after_call(bundle):
    model = tuner.load(bundle, cpu=True)
    inputs = [models.random_inputs(MODEL, seed) for seed in range(2)]
    inputs[1]["image"] = np.asfortranarray(inputs[1]["image"])
    for given, result in zip(inputs, [model(**given) for given in inputs], strict=True):
        models.assert_close(result, models.onnx_runtime(MODEL, given))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (
            {"image": np.zeros((2, 3, 16, 16), "f")},
            r"float32 \(1, 3, 16, 16\), but is float32 \(2, 3, 16, 16\)",
        ),
        ({"image": np.zeros((1, 3, 16, 16))}, "must be float32.* but is float64"),
        ({"picture": np.zeros((1, 3, 16, 16), "f")}, "takes image, but was given picture"),
        ({"image": [1.0]}, "must be a NumPy array"),
    ],
)
def test_other_inputs_are_refused(bundle, inputs, message):
    with pytest.raises(InputError, match=message):
        tuner.load(bundle, cpu=True)(**inputs)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: (b / "manifest.json").write_text("{"), "cannot read"),
        (lambda b: edit(b, lambda m: m.update(format=3)), "format 3"),
        (lambda b: edit(b, lambda m: m.update(weights_crc32=None)), "no checksums"),
        (lambda b: edit(b, with_check(buffer="nothing")), "check of 'nothing' is of no input"),
        (lambda b: edit(b, with_check(high="9")), "no valid range"),
        (lambda b: edit(b, with_check(inputs=["picture"])), "unknown input"),
        (lambda b: edit(b, lambda m: m.pop("launches")), "lacks 'launches'"),
        (lambda b: edit(b, lambda m: m["buffers"].pop("image")), "does not declare image"),
        (lambda b: edit(b, lambda m: m.update(weights="../weights.safetensors")), "outside itself"),
        (lambda b: edit(b, lambda m: m.update(weights="/etc/passwd")), "outside itself"),
        (lambda b: edit(b, lambda m: m.update(weights=7)), "not text"),
        (lambda b: edit(b, lambda m: m.update(variants=["../bundle/.."])), "outside itself"),
        (lambda b: edit(b, lambda m: m.pop("arena")), "lacks 'arena'"),
        (lambda b: edit(b, lambda m: m["arena"].update(bytes=64)), "outside the arena of 64"),
        (lambda b: edit(b, lambda m: m["arena"].update(bytes="all")), "no size of an arena"),
        (lambda b: edit(b, with_offsets(image=-256)), "outside the arena"),
        (lambda b: edit(b, with_offsets(image=4)), "multiple of 16"),
        (lambda b: edit(b, with_offsets(image=None)), "'image' has no offset"),
        (lambda b: edit(b, with_offsets(logits=16)), "'logits'.* overlaps 'image'"),
        (lambda b: edit(b, with_offsets(weight0=0)), "offset for 'weight0'"),
        (lambda b: edit(b, lambda m: m["buffers"]["image"].update(role="weight")), "the role"),
        (lambda b: edit(b, lambda m: m["buffers"]["weight0"].update(shape=[1])), "bytes, not 4"),
        (lambda b: moved_out_and_linked(b / "weights.safetensors"), "outside itself"),
        (lambda b: (b / "weights.safetensors").write_bytes(b"short"), "damaged"),
        (lambda b: next(b.glob("conv*.ll")).write_text(""), "not the file that was exported"),
        (lambda b: next(b.glob("conv*.ll")).unlink(), "lacks its file"),
    ],
)
def test_a_damaged_bundle_is_refused(bundle, damage, message):
    damage(bundle)
    with pytest.raises(InputError, match=message):
        tuner.load(bundle, cpu=True)


def test_the_runtime_follows_any_valid_plan(gfxtune, rocm, bundle):
    def mirror(manifest):
        arena = manifest["arena"]
        for name, offset in arena["offsets"].items():
            size = 4 * int(np.prod(manifest["buffers"][name]["shape"]))
            arena["offsets"][name] = (arena["bytes"] - offset - size) // 16 * 16

    edit(bundle, mirror)
    np.savez(gfxtune.folder / "in.npz", **(inputs := models.random_inputs(MODEL)))
    gfxtune.with_gpu(rocm[6])("run", "bundle", "--inputs", "in.npz", "--outputs", "out.npz")
    reference = models.onnx_runtime(MODEL, inputs)
    models.assert_close(dict(np.load(gfxtune.folder / "out.npz")), reference)


def test_a_failed_export_leaves_the_old_bundle(bundle):
    before = sorted(bundle.parent.rglob("*"))
    with pytest.raises(OSError, match="full"), replacing(bundle) as staged:
        (staged / "manifest.json").write_text("half")
        raise OSError("the disk is full")
    assert sorted(bundle.parent.rglob("*")) == before


def test_exporting_again_keeps_the_users_own_files(bundle):
    (bundle / "notes").mkdir()
    (bundle / "notes" / "manifest.json").write_text("mine")
    with replacing(bundle) as staged:
        (staged / "manifest.json").write_text("new")
    files = {str(path.relative_to(bundle)): path.read_text() for path in bundle.rglob("*.*")}
    assert files == {"manifest.json": "new", "notes/manifest.json": "mine"}
