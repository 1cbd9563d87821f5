"""A TVM script beside `compile_model`: `partition_for_cutlass`, then TVM's VM with its CUDA graphs.

A row is `model:BATCHxSEQ`. With `:dynamic`, the script's build takes any size up to that one. With
`:relay`, the whole model goes through a Relay file, and the peer is torch.compile.
"""

import argparse
import functools
import sys

import torch
import tvm
from tvm import relax

from benchmarks.models import extents, request
from benchmarks.reports import add_common_arguments, row, run_jobs
from tvm_cutlass_byoc import build_cutlass_kernels, compile_model, load, partition_for_cutlass
from tvm_cutlass_byoc.cli.bench import engines
from tvm_cutlass_byoc.cli.bench.measure import relative_errors, time_interleaved
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.runtime.device import gpu_info
from zoo.encoders import random_encoder
from zoo.saved_models import import_by

LAYERS = 12
# The most that a script may take, over `compile_model`'s time or torch.compile's.
ROWS = {
    "bert:1x128": 1.10,
    "bert:8x128": 1.05,
    "bert:8x128:dynamic": None,
    "modernbert:8x512": 1.03,
    "qwen3:8x512": 1.03,
    "bert-large:8x128:relay": 1 / 1.2,
}


def script(mod, params, path):
    mod = partition_for_cutlass(mod, params)
    if sizes := list(mod["main"].attrs.get("tir_var_upper_bound", ())):
        mod["main"] = mod["main"].with_attr("relax.rewrite_cuda_graph.capture_symbolic_vars", sizes)
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        library = build_cutlass_kernels(mod, gpu_info().sm, path, tune=False)
    return relax.VirtualMachine(library, tvm.cuda())["main"]


def compare(settings, title):
    name, shape, variant = (*title.split(":"), None)[:3]
    depth = {} if variant == "relay" else {"num_hidden_layers": LAYERS}
    model, folder = random_encoder(name, **depth), settings.work / title.replace(":", "-")
    inputs, sizes = request(model, shape, is_unpadded=False), extents(shape)
    if variant == "relay":
        folder.mkdir(exist_ok=True)
        arrays = {key: x.numpy(force=True) for key, x in inputs.items()}
        mod, params = import_by("relay-pytorch", model, arrays, folder)
        peer = engines.torch_compile(model, inputs, "float16")
    else:
        ranges = [(1, size) if variant else size for size in sizes]
        mod, params = from_huggingface(model, *ranges, "float16")
        compile_model(mod, params, folder, tune=False, check=False)
        peer = functools.partial(load(folder), **inputs)
    main = script(mod, params, folder.with_suffix(".so"))
    names = [var.name for var in mod["main"].params if var.name not in params]
    ours = functools.partial(main, *(tvm.runtime.from_dlpack(inputs[each]) for each in names))
    torch.cuda.empty_cache()
    yield None

    kept = inputs["attention_mask"].bool()
    ours()  # The first call captures, and later ones replay.
    (error,) = relative_errors([torch.from_dlpack(ours()[0])[kept]], [peer()[0][kept]])
    yield row("error beside the peer", error, "", at_most=1e-2)
    times = {k: x.median_ms for k, x in time_interleaved({"script": ours, "peer": peer}).items()}
    yield from (row(engine, median, "ms") for engine, median in times.items())
    yield row("script over peer", times["script"] / times["peer"], "x", at_most=ROWS.get(title))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    add_common_arguments(parser, "scripts", case_timeout=60)
    settings = parser.parse_args()
    cases = {title: ("compare", title) for title in settings.rows}
    return run_jobs("benchmarks.scripts", {}, cases, settings).has_missed()


if __name__ == "__main__":
    sys.exit(main())
