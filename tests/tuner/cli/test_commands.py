import csv
import re
import subprocess
from importlib.metadata import version as installed_version

import onnx
import pytest

from tests import models
from tuner.compiler.amdgpu import link
from tuner.errors import InputError
from tuner.parsing import parse_seconds, parse_shapes

SERIALISED = models.small_network().SerializeToString()


def with_operators(*operators):
    net = models.Builder()
    x = net.input("x", [4])
    for operator in operators:
        domain, _, name = operator.rpartition(".")
        x = net(name, x, domain=domain)
    return net.model(y=x).SerializeToString()


def with_input(shape, dtype=None):
    net = models.Builder()
    return net.model(y=net("Relu", net.input("x", shape, dtype))).SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (SERIALISED[: len(SERIALISED) // 2], "truncated"),
        (b"PK\x03\x04 a PyTorch checkpoint", "not an ONNX model"),
        (
            with_operators("Unique", "Relu", "Det", "my.ops.Relu"),
            "operators: Det, Unique, my.ops.Relu",
        ),
        (with_operators("QuantizeLinear", "DequantizeLinear"), "quantised (int8)"),
        (with_input(["batch", "tokens"]), "--shape x=<batch>x<tokens>"),
        (with_input([4], "float64"), "'x' is float64"),
    ],
    ids=range(8),
)
def test_a_bad_model_gets_one_clear_error_and_no_log(gfxtune, content, message):
    if content is not None:
        (gfxtune.folder / "model.onnx").write_bytes(content)
    assert message in gfxtune.error("tune", "model.onnx", "--target", "mi300x")
    assert not (gfxtune.folder / "gfxtune.db").exists()


def test_missing_external_weights_are_named(gfxtune):
    path = gfxtune.folder / "model.onnx"
    onnx.save(
        models.small_network(),
        path,
        save_as_external_data=True,
        location="w.data",
        size_threshold=0,
    )
    (gfxtune.folder / "w.data").unlink()
    assert "w.data" in gfxtune.error("tune", path, "--target", "mi300x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "resnet50", "--target", "gfx9999"], "nearest names are gfx9"),
        (["tune", "resnet50"], "no usable AMD GPU: the HIP library cannot be loaded"),
        (["tune", "resnet50", "--device", "gpu7"], "not of the form"),
        (["tune", "resnet50", "--target", "mi50", "--device", "0"], "not both"),
        (["tune", "resnet50", "--target", "mi50", "--trials", "0"], "number of trials"),
        (["tune", "resnet50", "--target", "mi50", "--dtype", "int8"], "fp16, bf16"),
        (["tune", "resnet50", "--target", "mi50", "--max-threads", "32"], "less than one wave"),
        (["tune", "resnet50", "--target", "mi50", "--strategy", "fft"], "winograd"),
        (["tune", "resnet50", "--target", "mi50", "--shape", "input=1x3x9x9"], "batchx3x224x224"),
        (["show"], "there is no log"),
        (["export", "/usr"], "is not a bundle"),
        (["bench", "."], "lacks its file manifest.json"),
        (["run", ".", "--inputs", "none.npz", "--outputs", "out.npz"], "none.npz"),
        (["devices", "--rocminfo", "none.txt"], "none.txt"),
        (["verify", __file__, "--target", "mi50"], "not a readable AMD code object"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(gfxtune, arguments, message):
    assert message in gfxtune.error(*arguments)


def test_a_lone_symbolic_batch_is_one_and_says_so(gfxtune):
    (gfxtune.folder / "model.onnx").write_bytes(with_input(["N", 8]))
    assert (
        "taking 1 for 'N'"
        in gfxtune("tune", "model.onnx", "--target", "mi50", "--trials", 1).stderr
    )


def test_version(gfxtune):
    assert gfxtune("--version").stdout == f"gfxtune {installed_version('gfxtune')}\n"


def test_an_export_after_too_few_trials_ends_on_the_whole_models_latency(gfxtune):
    net = models.Builder()
    product = net("MatMul", net.input("x", [4, 8]), net.weight([8, 8]))
    models.saved(net.model(y=net("Softmax", product)), gfxtune.folder)
    done = gfxtune("tune", "model.onnx", "--target", "mi50", "--trials", 1, "--export", "bundle")
    assert "us estimated in total, after 2 trials" in done.stderr.splitlines()[-1]


def test_show_says_that_its_figures_are_estimates(tuned):
    report, text = tuned.json("show"), tuned("show").stdout
    assert report["measured"] is False
    assert "estimated" in text and "measured" not in text
    assert report["trials"] == sum(task["trials"] for task in report["tasks"])
    assert report["latency_us"] == pytest.approx(
        sum(t["weight"] * t["latency_us"] for t in report["tasks"])
    )
    assert f"lds {report['rejected']['lds']}" in text


def test_replay_gives_one_curve_in_every_form(tuned, tmp_path):
    points = tuned.json("replay", "--tsv", tmp_path / "curve.tsv", "--plot", tmp_path / "curve.png")
    latencies, report = [point["latency_us"] for point in points], tuned.json("show")
    assert latencies == sorted(latencies, reverse=True)
    assert (points[-1]["trial"], latencies[-1]) == (
        report["trials"],
        pytest.approx(report["latency_us"]),
    )
    table = list(csv.DictReader((tmp_path / "curve.tsv").read_text().splitlines(), delimiter="\t"))
    assert [(float(row["latency_us"]), row["basis"]) for row in table] == [
        (us, "estimated") for us in latencies
    ]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"estimated latency.*\|\*", tuned("replay").stdout, re.S)


def test_replay_overlays_runs_of_this_log_and_of_others(gfxtune, tuned):
    models.saved(models.gemm(40, 64, 48), gfxtune.folder)
    for target in ("mi50", "mi100"):
        gfxtune("tune", "model.onnx", "--target", target, "--trials", 3)
    overlays = "--overlay", 1, "--overlay", tuned.folder / "gfxtune.db"
    text = gfxtune(
        "replay", *overlays, "--by", "time", "--tsv", "all.tsv", "--plot", "all.svg"
    ).stdout
    assert re.search(r"^\* run 2 .*mi100.*\n\+ run 1 .*mi50.*\nx run 1 .*mi210", text)
    assert text.rstrip().endswith(" s")
    table = csv.DictReader((gfxtune.folder / "all.tsv").read_text().splitlines(), delimiter="\t")
    curves = gfxtune.json("replay"), gfxtune.json("replay", "--run", 1), tuned.json("replay")
    assert [float(row["latency_us"]) for row in table] == [
        p["latency_us"] for c in curves for p in c
    ]
    assert gfxtune.json("show", "--run", 1)["arch"] == "gfx906"
    assert "has no run 3" in gfxtune.error("replay", "--overlay", 3)


def test_a_terminal_gets_a_live_table_with_the_total_under_it(gfxtune):
    gfxtune.environment |= {"FORCE_COLOR": "1", "TERM": "xterm"}
    models.saved(models.gemm(40, 64, 48), gfxtune.folder)
    frames = gfxtune("tune", "model.onnx", "--target", "mi50", "--trials", 3).stderr
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", frames)
    assert re.search(r"GFLOPS.*\nmatmul_40_64to48.*\n.*\n\d+ s \(\d+%\), mi50", text)


def test_targets_and_devices(gfxtune, recorded):
    assert {"r9-nano", "mi50", "mi300x", "rx-7900-xtx"} <= {
        gpu["name"] for gpu in gfxtune.json("targets")
    }
    saved = recorded / "rocminfo" / "gfx908_mi100_plus_igpu_gfx1036.txt"
    listed = gfxtune.json("devices", "--rocminfo", saved)
    assert [(gpu["arch"], gpu["default"]) for gpu in listed] == [
        ("gfx908", True),
        ("gfx1036", False),
    ]
    assert re.search(
        r"compute_units +120 +rocminfo", gfxtune("devices", "--rocminfo", saved).stdout
    )
    assert len(gfxtune.json("devices", "--kfd", recorded / "kfd")) == 6
    (gfxtune.folder / "model.onnx").write_bytes(with_input([8]))
    assert (
        gfxtune.json("tune", "model.onnx", "--target", saved, "--trials", 1)["gpu"]
        == "AMD Instinct MI100"
    )


FOREIGN = """
@lds = addrspace(3) global [80000 x i8] undef
define amdgpu_kernel void @large(i32 %i) "amdgpu-flat-work-group-size"="1,256" {
  %at = getelementptr i8, ptr addrspace(3) @lds, i32 %i
  store volatile i8 1, ptr addrspace(3) %at
  ret void
}
define amdgpu_kernel void @stacked(i32 %i) {
  %stack = alloca [900 x i32], addrspace(5)
  %at = getelementptr i32, ptr addrspace(5) %stack, i32 %i
  store volatile i32 1, ptr addrspace(5) %at
  ret void
}"""


@pytest.mark.parametrize("version", [4, 5, 6])
def test_verify_judges_a_code_object_whoever_built_it(gfxtune, tuned, llvm_tools, version):
    command = [
        "llc-22",
        "-mtriple=amdgcn-amd-amdhsa",
        "-mcpu=gfx950",
        "-mattr=+xnack",
        "-filetype=obj",
    ]
    flag = f'!{{i32 1, !"amdhsa_code_object_version", i32 {version}00}}'
    source = f"{FOREIGN}\n!llvm.module.flags = !{{!0}}\n!0 = {flag}"
    (gfxtune.folder / "k.hsaco").write_bytes(
        link(subprocess.check_output(command, input=source.encode()))
    )

    def broken(*options):
        return {
            (v["kernel"], v["rule"]) for v in gfxtune.json("verify", "k.hsaco", *options, status=1)
        }

    assert broken("--target", "mi355x") == {("stacked", "scratch")}
    assert broken("--target", "mi300x", "--threads", 512) == {
        *(("large", rule) for rule in ("arch", "lds", "workgroup")),
        *(("stacked", rule) for rule in ("arch", "scratch")),
    }
    assert (
        gfxtune.json(
            "verify", next((tuned.folder / "bundle").glob("conv*.hsaco")), "--target", "gfx90a"
        )
        == []
    )


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("5m", 300), ("1h30m", 5400), (" 1.5 MIN", 90)]
)
def test_times(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "5ms", "-5m", "1,5m", "1h30", "1:30"])
def test_a_time_that_is_unclear_is_refused(text):
    with pytest.raises(InputError, match="time"):
        parse_seconds(text)


def test_shapes():
    assert parse_shapes(["a=b=1x3", "c=(2, 4)", "c=5X6"]) == {
        "a=b": [[1, 3]],
        "c": [[2, 4], [5, 6]],
    }
    with pytest.raises(InputError, match="not of the form"):
        parse_shapes(["1x3x224x224"])
