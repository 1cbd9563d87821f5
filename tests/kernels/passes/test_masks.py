"""Windows and relative biases need nothing of size seq x seq, and a near miss stays right."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import models
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.report import report_on
from tvm_cutlass_byoc.workloads import Attention, Window

HEADS, HEAD, LONGEST = 2, 64, 300
LOWEST = torch.finfo(torch.float32).min


class Layer(torch.nn.Module):
    """`bias` takes this layer, Q and K, each key's distance from each query, and the mask."""

    def __init__(self, bias):
        super().__init__()
        self.bias = bias
        self.table = torch.nn.Parameter(torch.randn(17, HEADS))
        self.positions = torch.nn.Parameter(0.1 * torch.randn(HEADS, HEAD, 16))

    def forward(self, x, mask):
        q, k, v = x.unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        positions = torch.arange(x.shape[1])
        bias = self.bias(self, q, k, positions - positions[:, None], mask.bool()[:, None, None])
        return functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)


def hide(keep, fill=-torch.inf):
    return torch.where(keep, 0, fill)


def window(_, q, k, distance, mask):
    return hide((distance.abs() <= 40) & mask)


def lopsided(_, q, k, distance, mask):
    return hide((distance > -40) & (distance <= 40)) + hide(mask)


def sliding(_, q, k, distance, mask):
    return hide((distance > -70) & (distance <= 0) & mask)


def finite(_, q, k, distance, mask):
    return hide((distance.abs() < 9) & mask, LOWEST)


def alibi(_, q, k, distance, mask):
    slopes = torch.tensor([0.5, 0.01])[:, None, None]
    return hide(mask, LOWEST) - slopes * distance.abs()


def causal_alibi(_, q, k, distance, mask):
    slopes = torch.tensor([0.1, 0.01])[:, None, None]
    return slopes * torch.arange(q.shape[2]) + hide((distance <= 0) & mask, LOWEST)


def buckets(layer, q, k, distance, mask):
    return layer.table[(distance // 3).clamp(-8, 8) + 8].permute(2, 0, 1) + hide(mask, LOWEST)


def disentangled(layer, q, k, distance, mask):
    columns = (distance.clamp(-8, 7) + 8).expand(*q.shape[:2], -1, -1)
    by_query, by_key = ((x @ layer.positions).gather(-1, columns) for x in (q, k))
    return by_query + by_key.mT / 2 + hide(mask & mask.mT, LOWEST)


def repeated(_, q, k, distance, mask):
    """There are 2^30 paths to each condition."""
    keep = (distance.abs() <= 40) & mask
    for _ in range(30):
        keep = keep & keep
    return hide(keep)


def dilated(_, q, k, distance, mask):
    return hide((distance % 2 == 0) & mask)


def blocks(_, q, k, distance, mask):
    block = torch.arange(q.shape[2]) // 16
    return hide((block == block[:, None]) & mask)


def two_fills(_, q, k, distance, mask):
    return hide(distance.abs() < 9, -1e30) + hide(mask, -1e30)


def other_queries(_, q, k, distance, mask):
    return hide(mask & mask.flip(-1).mT, LOWEST)


def imported(bias, is_dynamic):
    torch.manual_seed(0)
    layer = Layer(bias).eval().requires_grad_(False)
    inputs = torch.zeros(3, LONGEST, 3 * HEADS * HEAD), torch.ones(3, LONGEST, dtype=torch.int64)
    seq = 2, LONGEST
    shapes = {"x": (3, seq, 3 * HEADS * HEAD), "mask": (3, seq)} if is_dynamic else None
    return layer, from_torch(layer, inputs, shapes, "float16")


def assert_right(run, layer, lengths):
    """Padded positions count too. Some of them see no key."""
    for length in lengths:
        x = np.random.default_rng(0).standard_normal((3, length, 3 * HEADS * HEAD)).astype("f2")
        positions = np.arange(length)
        mask = np.array([positions >= 0, positions < length // 3, positions > length // 2], "int64")
        expected = layer(torch.from_numpy(x).float(), torch.from_numpy(mask))
        (found,) = run(x=x, mask=mask)
        for sequence in range(3):
            assert models.relative_error(found[sequence], expected[sequence]) < 1.5e-3


def mask_of(module):
    (attention,) = (each for each in models.workloads_in(*module) if isinstance(each, Attention))
    return attention.mask


SHRUNK = {
    window: (Window(40, 40), 0),
    lopsided: (Window(39, 40), 0),
    sliding: (Window(69), 0),
    finite: (Window(8, 8), 0),
    alibi: (Window(), 1),
    causal_alibi: (Window(None, 0), 0),
    buckets: (Window(), 1),
    disentangled: (Window(), 2),
}


@pytest.mark.parametrize("bias", SHRUNK)
def test_the_kernels_apply_each_kind(serve, bias):
    layer, module = imported(bias, is_dynamic=False)
    mask = mask_of(module)
    assert (mask.bias_kind, mask.window, len(mask.lookups)) == ("PerKey", *SHRUNK[bias])
    assert_right(serve(*module), layer, [LONGEST])


def test_a_condition_that_is_used_again_and_again_is_read_once():
    assert mask_of(imported(repeated, is_dynamic=False)[1]).window == Window(40, 40)


@pytest.mark.parametrize("bias", SHRUNK)
def test_each_kind_is_found_at_any_length(bias):
    layer, module = imported(bias, is_dynamic=True)
    mask = mask_of(module)
    assert (mask.bias_kind, mask.window, len(mask.lookups)) == ("PerKey", *SHRUNK[bias])
    assert_right(models.serve_on_cpu(*module), layer, [2, 47, LONGEST])


@pytest.mark.parametrize(
    ("bias", "reason"),
    [
        (dilated, "not one run round its own"),
        (blocks, "more than the distance"),
        (two_fills, "finite fill is added to another mask"),
        (other_queries, "different masks"),
    ],
)
def test_a_near_miss_stays_right_and_says_why(bias, reason):
    layer, module = imported(bias, is_dynamic=False)
    assert mask_of(module).bias_kind == "Full"
    unfused = report_on(models.compiled(*module)).unfused
    assert [line for line in unfused if line.startswith("small mask") and reason in line]
    assert_right(models.serve_on_cpu(*module), layer, [LONGEST])
