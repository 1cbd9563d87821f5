"""A bare GEMM with its epilogue, and any number of rows, through the three steps."""

import numpy as np
import tvm
from tvm import relax

from tvm_cutlass_byoc import (
    build_cutlass_kernels,
    explain,
    partition_for_cutlass,
    tune_cutlass_kernels,
)

WIDTH = 1024


def dense_layer():
    shapes = {"x": (relax.Var("rows", "int64"), WIDTH), "w": (WIDTH, WIDTH), "b": (WIDTH,)}
    tensors = [relax.Var(name, relax.TensorType(s, "float16")) for name, s in shapes.items()]
    builder = relax.BlockBuilder()
    with builder.function("main", tensors):
        builder.emit_func_output(relax.op.nn.relu(relax.op.linear(*tensors)))
    return builder.get()


gpu = tvm.cuda()
sm = int(gpu.compute_version.replace(".", "")) if gpu.exist else 90
mod = partition_for_cutlass(dense_layer())
print(explain(mod))
mod, _ = tune_cutlass_kernels(mod, sm=sm, tune=False)
library = build_cutlass_kernels(mod, sm=sm, lib_path="out/dense_layer.so")

if gpu.exist:
    random = np.random.default_rng(0)
    x, w, b = (
        random.standard_normal(s).astype("float16") for s in ((77, WIDTH), (WIDTH, WIDTH), WIDTH)
    )
    found = relax.VirtualMachine(library, gpu)["main"](
        *(tvm.runtime.tensor(a, gpu) for a in (x, w, b))
    )
    expected = np.maximum(x.astype("float64") @ w.T + b, 0)
    error = np.linalg.norm(found.numpy() - expected) / np.linalg.norm(expected)
    print(f"Relative error against float64: {error:.1e}")
else:
    print("Built out/dense_layer.so. There is no GPU, so no kernel ran.")
