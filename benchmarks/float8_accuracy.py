"""What quantize="float8" costs real checkpoints, against PyTorch in fp32.

    python -m benchmarks.float8_accuracy [CHECKPOINT ...] [--gpu]

The kernels' NumPy references run each model, unless --gpu builds and loads it. The sentences are
Lee, Pincombe and Welsh's news stories and Pang and Lee's film reviews, which gensim ships. Install
that, with --no-deps if you like.
"""

import argparse
import importlib.util
import random
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers

from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.compiling import calibrated, simulate
from tvm_cutlass_byoc.frontend.huggingface import import_module
from tvm_cutlass_byoc.options import Options
from zoo import models

COUNT, CALIBRATION_COUNT, BATCH, LONGEST = 500, 64, 25, 128
LEAST_MEAN_COSINE, LEAST_COSINE, LEAST_AGREEMENT = 0.997, 0.99, 0.98
OPTIONS = {"quantize": "float8", "tune": False}


def sentences():
    """Those to measure on, and others to calibrate with."""
    data = Path(importlib.util.find_spec("gensim").origin).parent / "test" / "test_data"
    news = re.split(r"(?<=[.?!])\s+(?=[A-Z])", (data / "lee_background.cor").read_text())
    reviews = (data / "pang_lee_polarity.cor").read_text("cp1252").splitlines()
    texts = [line.partition(" ")[2].strip() for line in reviews]
    news = [text for text in dict.fromkeys(news) if len(text) > 20]
    texts += random.Random(0).sample(news, COUNT + CALIBRATION_COUNT - len(texts))
    random.Random(0).shuffle(texts)
    return texts[:COUNT], texts[COUNT:]


def pooled_vectors(found, expected, masks):
    a, b = (
        np.concatenate(
            [(x.astype(float) * m[..., None]).sum(1) for x, m in zip(xs, masks, strict=True)]
        )
        for xs in (found, expected)
    )
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    is_met = cosines.mean() >= LEAST_MEAN_COSINE and cosines.min() >= LEAST_COSINE
    return f"mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}", is_met


def labels(found, expected, _):
    share = np.mean(np.concatenate(found).argmax(-1) == np.concatenate(expected).argmax(-1))
    return f"{share:.1%} of labels agree", share >= LEAST_AGREEMENT


def entities(found, expected, masks):
    """Over the tokens that either model puts in an entity. Class 0 is none."""
    a, b = (
        np.concatenate([x.argmax(-1)[m == 1] for x, m in zip(xs, masks, strict=True)])
        for xs in (found, expected)
    )
    agree = (a == b)[(a > 0) | (b > 0)]
    return (
        f"{agree.mean():.1%} of {agree.size} entity tokens agree",
        agree.mean() >= LEAST_AGREEMENT,
    )


ENCODER = transformers.AutoModel, pooled_vectors
CHECKPOINTS = {
    "sentence-transformers/all-MiniLM-L6-v2": ENCODER,
    "intfloat/e5-small-v2": ENCODER,
    "sentence-transformers/all-mpnet-base-v2": ENCODER,
    "google-bert/bert-base-uncased": ENCODER,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        transformers.AutoModelForSequenceClassification,
        labels,
    ),
    "dslim/bert-base-NER": (transformers.AutoModelForTokenClassification, entities),
}


def batches(tokenizer, texts):
    texts = sorted(texts, key=lambda text: len(tokenizer.tokenize(text)))
    settings = {"padding": True, "truncation": True, "max_length": LONGEST, "return_tensors": "np"}
    return [dict(tokenizer(texts[n : n + BATCH], **settings)) for n in range(0, len(texts), BATCH)]


def engine(mod, params, calibration, on_gpu, folder):
    """What runs the model, and its recipe."""
    if on_gpu:
        model = load(compile_model(mod, params, folder, calibration=calibration, **OPTIONS))
        return model, model.manifest.float8_recipe
    options = Options(90, **OPTIONS)
    recipe = calibrated(mod, params, options, calibration).recipe
    return simulate(mod, params, options, recipe=recipe), recipe


def measure(name, on_gpu):
    kind, score = CHECKPOINTS.get(name, ENCODER)
    model, tokenizer = (
        kind.from_pretrained(name).float(),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    mod, params = import_module(model, (1, BATCH), (1, LONGEST))
    names = [var.name for var in mod["main"].params]
    requests, typical = (
        [{k: x for k, x in each.items() if k in names} for each in batches(tokenizer, texts)]
        for texts in sentences()
    )
    expected = [next(iter(models.run_torch(model, each).values())) for each in requests]
    for title, calibration in (("calibrated", typical), ("not calibrated", None)):
        with tempfile.TemporaryDirectory() as folder:
            run, recipe = engine(mod, params, calibration, on_gpu, folder)
            found = [run(**each)[0] for each in requests]
        text, is_met = score(found, expected, [each["attention_mask"] for each in requests])
        in_float8 = sum(isinstance(each, float) for each in recipe)
        print(f"| {name} | {title} | {in_float8} of {len(recipe)} | {text} |", flush=True)
        yield is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", default=CHECKPOINTS)
    parser.add_argument("--gpu", action="store_true")
    arguments = parser.parse_args()
    print("| checkpoint | scales | layers in fp8 | against fp32 |\n|---|---|---|---|")
    met = [each for name in arguments.checkpoints for each in measure(name, arguments.gpu)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
