"""PyTorch's ops at the edges of their definitions, against PyTorch itself."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.support.torch_ops import module_of
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.frontend import from_torch

INF, NAN = math.inf, math.nan


def assert_as_pytorch(serve, function, **inputs):
    run = serve(*from_torch(module_of(function), inputs))
    found = run(**{name: x.numpy() for name, x in inputs.items()})
    for ours, theirs in zip(found, function(**inputs), strict=True):
        np.testing.assert_allclose(ours.astype("float32"), theirs.float(), 1e-6, strict=True)


def test_a_bag_skips_its_padding_and_sees_no_other_bags_infinity(serve):
    def bags(ids, table, offsets, weights):
        ragged = [
            F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=padding)
            for mode in ("sum", "mean")
            for padding in (None, -1, 1)
        ]
        return (
            *ragged,
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(ids.view(2, -1), table, mode="sum", padding_idx=-3),
        )

    assert_as_pytorch(
        serve,
        bags,
        ids=torch.tensor([0, 3, 3, 1, 1, 2, 0, 0]),
        table=torch.tensor([[1, 2, 3], [INF, -INF, NAN], [-INF, 4, 5], [10, 20, 30]]),
        offsets=torch.tensor([0, 3, 4, 6, 6]),
        weights=torch.tensor([1, 2, 3, -1, 1, 2, INF, 1]),
    )


def test_a_cast_to_e5m2_overflows_to_infinity(serve):
    def casts(x, weight):
        narrow = [y.to(torch.float8_e5m2) for y in (x, F.linear(x[:, :1].tile(8) / 8, weight))]
        return *narrow, *(y.float() for y in narrow)

    x = torch.tensor([[1e6, -1e6, 61440, 61439], [-7e4, INF, -INF, NAN], [3, 0, -0.3, 2e-5]])
    assert_as_pytorch(serve, casts, x=x, weight=torch.ones(16, 8))


def test_as_strided_reads_the_storage_of_a_transpose(serve):
    x = torch.arange(6.0).reshape(2, 3)
    assert_as_pytorch(serve, lambda x: [y.as_strided((2, 2), (1, 2)) for y in (x.T, x.T * 2)], x=x)


@pytest.mark.parametrize("x", [torch.ones(2, 3).T, torch.ones(3, 2)[1:]])
def test_as_strided_is_refused_where_an_example_is_a_strided_view(x):
    with pytest.raises(CutlassError, match="as_strided depends on the layout of the input 'x'"):
        from_torch(module_of(lambda x: (x * 2).as_strided((2, 2), (1, 2), 0)), x)
