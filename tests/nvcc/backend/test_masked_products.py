"""TVM's own matmul with a mask in its epilogue, which DLight vectorizes."""

import pytest
from tvm.relax import op

from tvm_cutlass_byoc.backend import library
from zoo.programs import program


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_mask_is_read_a_byte_at_a_time(stock, dtype, tvm_sources):
    def masked(a, b, mask, fill):
        return op.where(mask, op.matmul(a, b), fill)

    mod = program(masked, (128, 48), (48, 128), (128, "bool"), (128,), dtype=dtype)
    library.build_executable(mod, 90, stock=stock)
    assert "matmul_where" in tvm_sources[0]
    assert "(ushort2*)" not in tvm_sources[0]
