"""Reductions and maps of more than 2^31 elements, where any offset in an int would wrap."""

import torch
import tvm_ffi
from tvm.relax import op

from tvm_cutlass_byoc import explain, partition_for_cutlass
from zoo import programs

ROWS, WIDTH = 2**21 + 1024, 1024


def test_the_last_elements_are_reached():
    def body(x):
        turned = op.permute_dims(op.reshape(x, (-1, 1024, WIDTH)), [0, 2, 1])
        return op.max(x, 0), op.max(x, 1), op.abs(x), op.nn.softmax(x, 0), turned

    mod = partition_for_cutlass(programs.program(body, (ROWS, WIDTH)))
    assert not explain(mod).other_ops
    x = torch.rand(ROWS, WIDTH, dtype=torch.float16, device="cuda").neg_()
    x[-1] = torch.arange(WIDTH) / 8 + 64
    torch.cuda.synchronize()
    results = programs.on_gpu(mod).machine["main"](tvm_ffi.from_dlpack(x))
    torch.cuda.synchronize()
    columns, rows, sizes, shares, turned = map(torch.from_dlpack, results)
    assert columns.equal(x[-1])
    assert rows.equal(x.amax(1))
    assert sizes.equal(x.abs())
    assert shares[-1].eq(1).all()
    assert not shares[:-1].any()
    assert turned.equal(x.view(-1, 1024, WIDTH).mT)
