"""Compiles the real BERT-base from HuggingFace, and checks a sentence against PyTorch."""

import statistics
import sys
import time

import numpy as np
import torch
import transformers
import tvm

from tvm_cutlass_byoc import compile_model, explain, load, partition_for_cutlass
from tvm_cutlass_byoc.frontend import from_huggingface

NAME = "google-bert/bert-base-uncased"
SENTENCE = "TVM compiles the graph, and CUTLASS runs it on tensor cores."
MAX_ERROR = 5e-3


def run_on_gpu(folder, inputs):
    model = load(folder)
    seconds = []
    for _ in range(50):
        start = time.perf_counter()
        outputs = model(**inputs)
        seconds.append(time.perf_counter() - start)
    print(f"Latency, NumPy in and out: {1e3 * statistics.median(seconds):.2f} ms")
    return outputs.last_hidden_state


def run_on_cpu(mod, params, inputs):
    print("There is no GPU, so no kernel ran. Checking the partitioned graph on the CPU instead.")
    mod = partition_for_cutlass(mod, annotate_codegen=False)
    vm = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    arrays = inputs | params
    return vm["main"](*(tvm.runtime.tensor(arrays[p.name]) for p in mod["main"].params))[0].numpy()


def main():
    has_gpu = tvm.cuda().exist
    bert = transformers.AutoModel.from_pretrained(NAME)
    inputs = dict(transformers.AutoTokenizer.from_pretrained(NAME)(SENTENCE, return_tensors="np"))

    mod, params = from_huggingface(bert, batch=(1, 8), seq=(1, 512), dtype="float16")
    print(explain(partition_for_cutlass(mod, params)))
    folder = compile_model(mod, params, "out/bert-base", sm=None if has_gpu else 90, tune=False)
    print(f"Compiled {NAME} into {folder}")

    hidden = run_on_gpu(folder, inputs) if has_gpu else run_on_cpu(mod, params, inputs)
    with torch.no_grad():
        expected = bert(**{name: torch.from_numpy(x) for name, x in inputs.items()})[0].numpy()
    error = np.linalg.norm(hidden - expected) / np.linalg.norm(expected)
    print(f"Relative error against PyTorch in fp32, on {SENTENCE!r}: {error:.1e}")
    return not error <= MAX_ERROR


if __name__ == "__main__":
    sys.exit(main())
