"""Rows that each pick a matrix: by offsets, as `torch._grouped_mm` takes them, or by an index."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc import CutlassError, compile_model, explain, load, partition_for_cutlass
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.workloads import GroupedGemm
from zoo import programs
from zoo.programs import assert_close, program, random_array

GROUPS, DEPTH, WIDTH = 5, 72, 136
# Each group's end, for 300 rows.
ENDS = {
    "balanced": [60, 120, 180, 240, 300],
    "skewed": [1, 2, 270, 299, 300],
    "empty groups": [0, 0, 129, 129, 300],
    "all in the first": [300] * 5,
    "rows left over": [7, 50, 50, 51, 200],
    "falling": [90, 20, -5, 140, 300],
    "past the end": [100, 2**31 - 1, 5, 900, 900],
}


class ByOffsets(torch.nn.Module):
    def __init__(self, is_transposed=True):
        super().__init__()
        weight = torch.randn(GROUPS, WIDTH, DEPTH).bfloat16() / 8
        self.weight = torch.nn.Parameter(weight if is_transposed else weight.mT.contiguous())
        self.is_transposed = is_transposed

    def forward(self, x, ends):
        weight = self.weight.mT if self.is_transposed else self.weight
        return functional.relu(torch._grouped_mm(x, weight, ends))


def by_offsets(layer):
    example = torch.zeros(300, DEPTH).bfloat16(), torch.tensor(ENDS["balanced"]).int()
    return from_torch(layer, example, {"x": [(1, 300), DEPTH]})


@pytest.mark.parametrize("is_transposed", [True, False])
def test_one_build_serves_any_offsets(serve, is_transposed):
    torch.manual_seed(0)
    module = by_offsets(layer := ByOffsets(is_transposed))
    (gemm,) = models.workloads_in(*module)
    assert isinstance(gemm, GroupedGemm)
    weights = (layer.weight.mT if is_transposed else layer.weight).detach().double().numpy()
    run, random = serve(*module), np.random.default_rng(0)
    for ends in ENDS.values():
        for rows in (300, 1, 131):
            x = random_array(random, (rows, DEPTH), "bfloat16")
            is_before = np.arange(rows)[:, None] < ends
            products = np.einsum("rk,rkn->rn", x, weights[is_before.argmax(1)])
            (found,) = run(x=x.astype("bfloat16"), ends=np.int32(ends))
            expected = np.maximum(products * is_before[:, -1:], 0)
            assert_close(found.astype(float), expected, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("sm", [None, 80])
def test_one_graph_replays_a_thousand_routings(sm, tmp_path):
    torch.manual_seed(0)
    layer, x = ByOffsets().requires_grad_(False), torch.randn(300, DEPTH).bfloat16()
    model = load(compile_model(*by_offsets(layer), tmp_path, sm, tune=False))
    each_group = functional.relu(x.double() @ layer.weight.double().mT)
    for _ in range(1000):
        ids = torch.multinomial(torch.rand(GROUPS) ** 8 + 1e-9, 300, True).sort().values
        (found,) = model(x, ids.bincount(minlength=GROUPS).cumsum(0).int())
        assert_close(found.double().numpy(), each_group[ids, range(300)].numpy(), "bfloat16")


def test_offsets_along_k_are_refused_by_name():
    class AlongK(torch.nn.Module):
        def forward(self, a, b, ends):
            return torch._grouped_mm(a, b, ends)

    a, b = torch.zeros(16, 32).bfloat16(), torch.zeros(16, 32).bfloat16().T
    with pytest.raises(CutlassError, match=r"_grouped_mm.*must cut the rows"):
        from_torch(AlongK(), (a, b, torch.tensor([16, 32]).int()))


def picked(x, ids, weights, biases, mode):
    matrices, rows = op.take(weights, ids, 0, mode), op.expand_dims(x, 1)
    return op.nn.gelu(op.squeeze(op.matmul(rows, matrices), 1) + op.take(biases, ids, 0, mode))


def by_index(mode="clip", depth=DEPTH, width=WIDTH, dtype="float16", groups=GROUPS, rows="n"):
    shapes = (rows, depth), (rows, "int64"), (groups, depth, width), (groups, width)
    return program(lambda *x: picked(*x, mode), *shapes, dtype=dtype, bounds={"n": (0, 2000)})


@pytest.mark.parametrize(
    ("mode", "depth", "width", "dtype", "groups"),
    [
        ("clip", DEPTH, WIDTH, "float16", GROUPS),
        ("wrap", 37, 21, "float16", 300),
        ("clip", 24, 40, "float32", 2),
    ],
)
def test_each_row_gets_the_matrix_and_bias_that_it_picks(
    offload, mode, depth, width, dtype, groups
):
    run, random = offload(by_index(mode, depth, width, dtype, groups)), np.random.default_rng(0)
    weights = random_array(random, (groups, depth, width), dtype, depth**-0.5)
    biases = random_array(random, (groups, width), dtype)
    for rows in (1100, 1, 33):
        x, ids = random_array(random, (rows, depth), dtype), random.integers(-9, groups + 9, rows)
        sums = np.einsum("rk,rkn->rn", x, weights.take(ids, 0, mode=mode))
        expected = functional.gelu(torch.from_numpy(sums + biases.take(ids, 0, mode=mode)))
        found = run(x, ids, weights, biases)
        assert_close(found, expected.numpy(), dtype)
        np.testing.assert_array_equal(run(x, ids, weights, biases), found)
    assert run(x[:0], ids[:0], weights, biases).shape == (0, width)


def test_too_many_matrices_stay_a_batched_product_with_the_reason():
    mod = by_index(groups=5000, depth=8, width=8)
    assert not any(isinstance(each, GroupedGemm) for each in programs.workloads_of(mod))
    assert "more than 4096 matrices" in str(explain(partition_for_cutlass(mod)))
