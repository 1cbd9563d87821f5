"""TVM's own matmul with a mask in its epilogue, which DLight vectorizes."""

import numpy as np
import pytest
from tvm.relax import op

from tvm_cutlass_byoc import partition_for_cutlass
from tvm_cutlass_byoc.backend import library
from zoo.programs import on_gpu, program, with_references


def masked_product(dtype):
    def body(a, b, mask, fill):
        return op.where(mask, op.matmul(a, b), fill)

    return program(body, (128, 48), (48, 128), (128, "bool"), (128,), dtype=dtype)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_mask_is_read_a_byte_at_a_time(stock, dtype, tvm_sources):
    library.build_executable(masked_product(dtype), 90, stock=stock)
    assert "matmul_where" in tvm_sources[0]
    assert "(ushort2*)" not in tvm_sources[0]


@pytest.mark.parametrize("build", [with_references, pytest.param(on_gpu, marks=pytest.mark.gpu)])
def test_a_masked_product_of_integers_is_exact(build):
    random = np.random.default_rng(0)
    a, b, fill = (random.integers(-9, 9, s, "int32") for s in ((128, 48), (48, 128), 128))
    mask = random.random(128) < 0.5
    found = build(partition_for_cutlass(masked_product("int32")))(a, b, mask, fill)
    np.testing.assert_array_equal(np.squeeze(found), np.where(mask, a @ b, fill))
