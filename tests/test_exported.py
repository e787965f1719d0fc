"""Transformers as people export them, as AMD kernels on the CPU beside ONNX Runtime.

They need PyTorch, torchvision, onnxscript, transformers and timm, and download the models.
"""

import numpy as np
import onnxruntime
import pytest

import tuner
from tests import models

pytestmark = pytest.mark.slow

TEXTS = ["The house is wonderful, and its garden is large.", "Hello there"]


def text_model(name, kind, **options):
    transformers = pytest.importorskip("transformers")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="np"
    )
    model = getattr(transformers, kind).from_pretrained(name, dtype="float32")

    def forward(input_ids, attention_mask):
        return model(input_ids=input_ids, attention_mask=attention_mask, **options)[0]

    return model, forward, {name: tokens[name] for name in ("input_ids", "attention_mask")}


def detr():
    pytest.importorskip("timm")
    kind = pytest.importorskip("transformers").DetrForObjectDetection
    model = kind.from_pretrained("facebook/detr-resnet-50")
    mask = np.broadcast_to(np.arange(128) < 96, (1, 96, 128)).astype(np.int64)

    def forward(image, mask):
        found = model(pixel_values=image, pixel_mask=mask)
        return found.logits, found.pred_boxes

    return model, forward, {"image": models.normal(1, 3, 96, 128), "mask": mask}


def swin():
    model = pytest.importorskip("torchvision").models.swin_t()
    return model, model.forward, {"image": models.normal(1, 3, 224, 224)}


MODELS = {
    "roberta": lambda: text_model("FacebookAI/roberta-base", "AutoModel"),
    "smollm2": lambda: text_model(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", use_cache=False
    ),
    "detr": detr,
    "swin": swin,
}


def assert_runs_as_onnx_runtime_does(path, inputs):
    log, bundle = path.parent / "log.db", path.parent / "bundle"
    shapes = {name: array.shape for name, array in inputs.items()}
    report = tuner.tune(path, target="mi300x", trials=1, shapes=shapes, log=log, export=bundle)
    session = onnxruntime.InferenceSession(path)
    wanted = dict(
        zip((x.name for x in session.get_outputs()), session.run(None, inputs), strict=True)
    )
    models.assert_close(tuner.load(bundle, cpu=True)(**inputs), wanted, tolerance=1e-3)
    assert any(task.name.startswith("attention") for task in report.tasks)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_from_either_of_pytorchs_exporters(name, exporter, tmp_path):
    torch = pytest.importorskip("torch")
    model, forward, inputs = MODELS[name]()
    wrapper = torch.nn.ModuleList([model]).eval()
    wrapper.forward = forward
    given, path = tuple(map(torch.tensor, inputs.values())), tmp_path / "model.onnx"
    with torch.no_grad():
        torch.onnx.export(
            wrapper, given, path, input_names=list(inputs), dynamo=exporter == "dynamo"
        )
    assert_runs_as_onnx_runtime_does(path, inputs)


def test_minilm_after_onnx_runtimes_optimiser(tmp_path):
    pytest.importorskip("torch")
    from onnxruntime.transformers.optimizer import optimize_model

    hub = pytest.importorskip("huggingface_hub")
    original = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=tmp_path)
    optimised = optimize_model(original, "bert", num_heads=12, hidden_size=384)
    assert optimised.get_fused_operator_statistics()["Attention"] == 6
    optimised.save_model_to_file(str(path := tmp_path / "optimised.onnx"))
    random = np.random.default_rng(0)
    inputs = {
        "input_ids": random.integers(0, 30000, (2, 24)),
        "attention_mask": (np.arange(24) < [[24], [15]]).astype(np.int64),
        "token_type_ids": random.integers(0, 2, (2, 24)),
    }
    assert_runs_as_onnx_runtime_does(path, inputs)
