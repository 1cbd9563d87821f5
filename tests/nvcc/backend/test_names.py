"""A user's names reach TVM's CUDA source, and stay names there."""

import numpy as np
import tvm
from tvm import relax, te
from tvm.relax import op

from tvm_cutlass_byoc import partition_for_cutlass
from tvm_cutlass_byoc.backend.library import build_executable
from tvm_cutlass_byoc.backend.names import with_plain_names
from zoo.programs import Runner, program

KERNELS = ("my kernel", "my_kernel_0", "核")


def sums_of_rows(builder, x, factor, name):
    rows = te.placeholder([tvm.tirx.Var(n, "int64") for n in ("r r", "int")], name="my buffer")
    column = te.reduce_axis((0, rows.shape[1]), name="k */")
    sums = te.compute(
        rows.shape[:1], lambda i: te.sum(rows[i, column] * factor, column), name="half"
    )
    kernel = te.create_prim_func([rows, sums]).with_attr("global_symbol", name)
    # TVM fuses the second kernel with no other, and so keeps its buffers' names.
    kernel = (
        kernel.with_attr("op_pattern", 8) if factor > 1 else kernel.without_attr("global_symbol")
    )
    result = relax.TensorType([x.ty.shape[0]], "float32")
    return relax.call_tir(builder.add_func(kernel, name), [x], result)


def body(x):
    builder = relax.BlockBuilder.current()
    sizes = [tvm.tirx.Var(name, "int64") for name in ("n;m", "threadIdx")]
    y = builder.emit(op.abs(builder.match_cast(x, relax.TensorType(sizes, "float32"), "a b")))
    return tuple(sums_of_rows(builder, y, n, name) for n, name in enumerate(KERNELS, start=1))


def test_names_of_dimensions_kernels_and_buffers_compile():
    bounds = {"n;m": (1, 7), "threadIdx": (1, 9)}
    mod = partition_for_cutlass(program(body, ("a+b", "c"), dtype="float32", bounds=bounds))
    steps = build_executable(mod, 90).as_text()
    assert steps.index("shape_func_check") < steps.index("alloc_storage")
    assert "my_kernel_1" in steps
    plain = with_plain_names(mod)
    assert sorted(plain["main"].attrs["tir_var_upper_bound"].values()) == [7, 9]
    found = Runner(plain, tvm.compile(plain, "llvm"), tvm.cpu())(-np.ones((2, 5)))
    np.testing.assert_array_equal(found, [[5, 5], [10, 10], [15, 15]])
