"""Real weights on real sentences: all-MiniLM-L6-v2, whose heads have size 32, against PyTorch.

python -m benchmarks.minilm prepare    needs the hub, PyTorch and nvcc, but no GPU
python -m benchmarks.minilm check      needs that folder, a GPU and TVM's runtime alone
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import tvm_cutlass_byoc

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MAX_ERROR = 3.5e-3
SENTENCES = [
    "A man is eating a piece of bread.",
    "Someone has a sandwich for lunch.",
    "The compiler fuses the bias and the activation into the matrix product.",
    "Kernels that do more work for each byte of memory traffic run faster.",
    "Rain.",
    "Le café est fermé le dimanche, n'est-ce pas ?",
    "After three days of steady rain, the river rose over its banks and the council closed the "
    "old bridge, so that everyone from the eastern villages had to drive twenty miles to market.",
]
BATCHES = {"all": SENTENCES, "shortest": SENTENCES[4:5], "long": [" ".join(SENTENCES * 3), "Yes."]}


def prepare(folder, sm):
    import torch
    import transformers

    from tvm_cutlass_byoc.frontend import from_huggingface

    module = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    mod, params = from_huggingface(module, batch=(1, 8), seq=(1, 512), dtype="float16")
    tvm_cutlass_byoc.compile_model(mod, params, folder, sm=sm, tune=False)
    for name, sentences in BATCHES.items():
        inputs = tokenizer(sentences, padding=True, return_tensors="pt")
        with torch.no_grad():
            np.savez(folder / f"{name}.npz", **inputs, **module(**inputs))
    print(f"Prepared {folder}")


def check(folder):
    model, errors = tvm_cutlass_byoc.load(folder), []
    for name in BATCHES:
        saved = np.load(folder / f"{name}.npz")
        outputs = model(*(saved[spec.name] for spec in model.manifest.inputs))
        mask = saved["attention_mask"]
        for output, found in outputs._asdict().items():
            errors.append(np.linalg.norm(found - saved[output]) / np.linalg.norm(saved[output]))
            print(f"{name} {mask.shape}: {output} has relative error {errors[-1]:.2e}")
        ours, theirs = (embed(x, mask) for x in (outputs[0], saved["last_hidden_state"]))
        cosine = (ours * theirs).sum(axis=1).min()
        print(f"{name}: the lowest cosine of an embedding with PyTorch's is {cosine:.7f}")
    passed = np.max(errors) <= MAX_ERROR
    print(f"Worst error {np.max(errors):.2e} (at most {MAX_ERROR}: {'ok' if passed else 'MISSED'})")
    return not passed


def embed(hidden, mask):
    total = (hidden.astype("float64") * mask[..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("phase", choices=("prepare", "check"))
    parser.add_argument("--folder", type=Path, default=Path("out/minilm"))
    parser.add_argument("--sm", type=int, default=90)
    given = parser.parse_args()
    sys.exit(prepare(given.folder, given.sm) if given.phase == "prepare" else check(given.folder))
