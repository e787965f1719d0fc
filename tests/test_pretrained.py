"""Pretrained models that 16 bits do not suit as they stand, as AMD kernels on the CPU.

They need PyTorch, onnxscript, transformers and diffusers, and download the models.
"""

from functools import cache

import numpy as np
import onnxruntime
import pytest

import tuner

pytestmark = pytest.mark.slow

TEXTS = ["Translate to German: The house is wonderful, and its garden is large.", "Hello there"]


def text_model(name, kind, padding_side, **options):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=padding_side)
    tokens = tokenizer(TEXTS, padding=True, return_tensors="pt")
    model = getattr(transformers, kind).from_pretrained(name, dtype="float32")

    def forward(input_ids, attention_mask):
        return model(input_ids=input_ids, attention_mask=attention_mask, **options)[0]

    return model, forward, {name: tokens[name] for name in ("input_ids", "attention_mask")}


def vae_decoder():
    model = pytest.importorskip("diffusers").AutoencoderKL.from_pretrained(
        "stabilityai/sd-vae-ft-mse"
    )
    latents = np.random.default_rng(0).normal(size=(1, 4, 8, 8)).astype("f") * 5
    torch = pytest.importorskip("torch")
    return model, lambda latents: model.decode(latents).sample, {"latents": torch.tensor(latents)}


MODELS = {
    "flan-t5-small": lambda: text_model("google/flan-t5-small", "T5EncoderModel", "right"),
    "smollm2": lambda: text_model(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "left", use_cache=False
    ),
    "vae-decoder": vae_decoder,
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch = pytest.importorskip("torch")

    @cache
    def export(name):
        model, forward, inputs = MODELS[name]()
        wrapper = torch.nn.ModuleList([model]).eval()
        wrapper.forward = forward
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        with torch.no_grad():
            names = {"input_names": list(inputs), "output_names": ["y"]}
            torch.onnx.export(wrapper, tuple(inputs.values()), path, dynamo=True, **names)
        return path, {name: tensor.numpy() for name, tensor in inputs.items()}

    return export


@pytest.mark.parametrize(
    ("dtype", "target", "tolerance"), [("fp16", "mi210", 1e-2), ("bf16", "rx-7900-xtx", 6e-2)]
)
@pytest.mark.parametrize("name", MODELS)
def test_it_is_right_in_16_bits_with_no_sample(name, dtype, target, tolerance, exported, tmp_path):
    (path, inputs), log = exported(name), tmp_path / "log.db"
    tuner.tune(path, target=target, dtype=dtype, trials=1, log=log)
    tuner.export(tmp_path / "bundle", log=log)
    model = tuner.load(tmp_path / "bundle", cpu=True)
    (wanted,) = onnxruntime.InferenceSession(path).run(None, inputs)
    errors = abs(model(**inputs)["y"] - wanted) / (abs(wanted) + np.sqrt(np.mean(wanted**2)))
    print(
        f"{name} {dtype}: worst {errors.max():.1e}, one in 2,000 {np.quantile(errors, 0.9995):.1e}"
    )
    assert np.quantile(errors, 0.9995) < tolerance and errors.max() < 3 * tolerance
    assert model.manifest.precision == {"fp16": "float16", "bf16": "bfloat16"}[dtype]
