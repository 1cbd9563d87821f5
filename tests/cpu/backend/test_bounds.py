"""A compiled module stays inside its tensors, though no loaded model checks its inputs."""

import numpy as np
import pytest
import torch
import tvm
from numpy.testing import assert_array_equal
from tvm import relax
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc import partition_for_cutlass
from tvm_cutlass_byoc.frontend import from_torch
from zoo.programs import Runner, program

TABLE = np.arange(16.0).reshape(8, 2)


def run_on_cpu(mod):
    mod = partition_for_cutlass(mod)
    return Runner(mod, tvm.compile(mod, "llvm"), tvm.cpu())


@pytest.mark.usefixtures("size_checks")
def test_a_size_outside_its_range_raises():
    class Head(torch.nn.Module):
        def forward(self, x):
            return x[:, :8].sum(1)

    run = models.serve_on_cpu(*from_torch(Head(), (torch.ones(1, 4),), {"x": [1, (2, 7)]}))
    assert run(x=np.ones((1, 7))) == [7]
    for columns in (1, 12):
        with pytest.raises(ValueError, match="out of range: this build takes 2 to 7"):
            run(x=np.ones((1, columns)))


def test_a_size_that_match_cast_names_is_checked_too():
    def body(x):
        ty = relax.TensorType([tvm.tirx.Var("m", "int64")], "float32")
        return op.exp(relax.BlockBuilder.current().match_cast(x, ty))

    run = run_on_cpu(program(body, ("n",), dtype="float32", bounds={"m": (1, 4)}))
    assert_array_equal(run(np.zeros(4)), 1)
    with pytest.raises(ValueError, match="m is out of range"):
        run(np.zeros(5))


def test_an_index_outside_its_axis_is_clamped():
    def body(x, rows, updates):
        column = op.reshape(rows, (3, 1))
        both = op.broadcast_to(column, (3, 2))
        return (
            op.take(x, rows, 0),
            op.take(x, op.arange(0, x.ty.shape[0] * 2, 1, "int64"), 0),
            op.gather_elements(x, both, 0),
            op.gather_nd(x, column),
            op.index_tensor(x, [rows]),
            op.gather_nd(x, both),
            op.scatter_elements(x, both, updates, 0),
            op.scatter_nd(x, column, updates),
            op.index_put(x, [both, op.reshape(op.arange(0, 2, 1, "int64"), (1, 2))], updates),
        )

    run = run_on_cpu(program(body, ("n", 2), (3, "int64"), (3, 2), dtype="float32"))
    taken, doubled, *found = run(TABLE, [100, -100, 3], -np.ones((3, 2)))
    assert_array_equal(taken, TABLE[[7, 0, 3]])
    assert_array_equal(doubled, TABLE[np.arange(16).clip(max=7)])
    for gathered in found[:3]:
        assert_array_equal(gathered, taken)
    assert_array_equal(found[3], TABLE[[7, 0, 3], [1, 0, 1]])
    for scattered in found[4:]:
        assert_array_equal(
            scattered, np.where(np.isin(np.arange(8), [7, 0, 3])[:, None], -1, TABLE)
        )
