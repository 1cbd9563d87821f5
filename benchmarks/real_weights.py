"""Real checkpoints in fp32 on the CPU, after the rewrites, against their source frameworks.

Each partition is served by its NumPy reference. Needs the HuggingFace hub, timm, and no GPU.
"""

import sys

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import transformers

from tvm_cutlass_byoc.backend.manifest import signature
from tvm_cutlass_byoc.backend.manifest.samples import random_inputs
from tvm_cutlass_byoc.compiling import as_compiled, simulate
from tvm_cutlass_byoc.frontend import from_huggingface, from_onnx
from tvm_cutlass_byoc.frontend.huggingface import load_model
from tvm_cutlass_byoc.frontend.torch.calls import named_outputs
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.report import report_on
from zoo import models

MAX_ERROR = 1e-4
OPTIONS = Options(90, tune=False)
RANGES = (1, 8), (1, 128)
SENTENCES = ["The river rose over its banks, and the council closed the old bridge.", "Rain."]
CHECKPOINTS = [
    "google-bert/bert-base-uncased",
    "dslim/bert-base-NER",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-cased-distilled-squad",
    "google/vit-base-patch16-224",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
    "Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx",
    "microsoft/resnet-50",
    "facebook/detr-resnet-50",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
]
SIZES = {"openai/whisper-tiny": {"decoder_seq": 4}}
# The folds need 16 bits, so these are also held to transformers' own float16.
IN_FLOAT16 = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModel,
    "google/flan-t5-small": transformers.T5EncoderModel,
}


def tokenize(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))


def imported(name):
    """The module, its weights, a request, and the source's outputs for that."""
    if name.endswith(".onnx"):
        owner, repository, file = name.split("/", 2)
        name = f"{owner}/{repository}"
        path, inputs = huggingface_hub.hf_hub_download(name, file), tokenize(name)
        expected = onnxruntime.InferenceSession(path).run(None, inputs)
        return *from_onnx(path, dict.fromkeys(inputs, RANGES)), inputs, expected
    model = load_model(name).float()
    if model.main_input_name == "input_ids":
        module, inputs = from_huggingface(model, *RANGES, "float32"), tokenize(name)
    else:  # One image or clip of noise.
        module = from_huggingface(model, dtype="float32", **SIZES.get(name, {}))
        inputs = random_inputs(signature.describe(module[0]["main"], module[1], 90), {})
    with torch.no_grad():
        outputs = model(**{key: torch.from_numpy(x) for key, x in inputs.items()})
    return *module, inputs, [x.numpy() for x in named_outputs(outputs).values()]


def check(name):
    mod, params, inputs, expected = imported(name)
    left = len(report_on(as_compiled(mod, params, OPTIONS)).declined)
    found = simulate(mod, params, OPTIONS)(**inputs)
    error = np.max([models.relative_error(*pair) for pair in zip(found, expected, strict=True)])
    print(f"| {name} | {error:.1e} | {left} |", flush=True)
    return error <= MAX_ERROR and not left


def check_float16(name):
    exact, half = (IN_FLOAT16[name].from_pretrained(name, dtype=t) for t in ("float32", "float16"))
    inputs = tokenize(name)
    kept = inputs["attention_mask"] == 1
    expected, theirs = (models.run_torch(m, inputs)["last_hidden_state"] for m in (exact, half))
    ours = simulate(*from_huggingface(exact, *RANGES), OPTIONS)(**inputs)[0]
    errors = [models.relative_error(found[kept], expected[kept]) for found in (ours, theirs)]
    print(f"{name} in float16: {errors[0]:.2e}, and transformers' own {errors[1]:.2e}")
    return errors[0] <= 1.5 * errors[1]


if __name__ == "__main__":
    print("| checkpoint | relative error | matmuls and convolutions left to TVM |\n|---|---|---|")
    names = sys.argv[1:] or dict.fromkeys([*CHECKPOINTS, *IN_FLOAT16])
    passed = [check(name) for name in names if name in CHECKPOINTS or name not in IN_FLOAT16]
    passed += [check_float16(name) for name in names if name in IN_FLOAT16]
    sys.exit(not all(passed))
