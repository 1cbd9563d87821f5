"""Rotary positions join the QKV GEMM however they are spelt, and a near miss stays right."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import models
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.report import report_on

WIDTH, HEADS = 96, 3


def halves(x, angles):
    first, second = x.chunk(2, -1)
    angles = torch.cat([angles, angles], -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


def two_products(x, angles):
    (first, second), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def neighbours(x, angles):
    angles = angles.repeat_interleave(2, -1)
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)


def partial(x, angles):
    return torch.cat([halves(x[..., :16], angles[..., :8]), x[..., 16:]], -1)


def scaled(x, angles):
    return 1.2 * halves(x, angles / 4)


def after_a_class_token(x, angles):
    return torch.cat([x[:, :, :1], neighbours(x[:, :, 1:], angles[1:])], 2)


def between_registers(x, angles):
    before, patches, after = x.split([3, 145, 2], 2)
    return torch.cat([before, halves(patches, angles[:145]), after], 2)


def class_token_moved(x, angles):
    return torch.cat([halves(x[:, :, 1:], angles[1:]), x[:, :, :1]], 2)


def mirrored(x, angles):
    angles = torch.cat([angles, angles], -1)
    return x * angles.cos().to(x.dtype) + x.flip(-1) * angles.sin().to(x.dtype)


def by_head(x, angles):
    return halves(x, angles * torch.arange(1, HEADS + 1)[:, None, None])


def by_length(x, angles):
    """Dynamic scaling: a position's angles change with the length."""
    return halves(x, angles / (angles.max() + 1))


class Layer(torch.nn.Module):
    def __init__(self, rotate, norm_axis, head):
        super().__init__()
        self.rotate, self.norm_axis, self.head = rotate, norm_axis, head
        self.projections = torch.nn.ModuleList(torch.nn.Linear(WIDTH, HEADS * head) for _ in "qkv")
        self.gains = torch.nn.Parameter(1 + 0.2 * torch.randn(2, head))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in self.projections)
        if self.norm_axis:
            q, k = (
                each * (each.square().mean(self.norm_axis, keepdim=True) + 1e-6).rsqrt() * gain
                for each, gain in zip((q, k), self.gains, strict=True)
            )
        angles = torch.arange(x.shape[1])[:, None] * 100 ** -torch.linspace(0, 1, self.head // 2)
        q, k = self.rotate(q, angles), self.rotate(k, angles)
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def imported(rotate, norm_axis, is_dynamic, head=64):
    torch.manual_seed(0)
    layer = Layer(rotate, norm_axis, head).eval().requires_grad_(False)
    shapes = {"x": (2, (2, 150), WIDTH)} if is_dynamic else None
    return layer, from_torch(layer, (torch.zeros(2, 150, WIDTH),), shapes, "float16")


def assert_right(run, layer, lengths):
    for length in lengths:
        x = (3 * np.random.default_rng(0).standard_normal((2, length, WIDTH))).astype("float16")
        assert models.relative_error(run(x=x)[0], layer(torch.from_numpy(x).float())) < 2.5e-3


@pytest.mark.parametrize(
    ("rotate", "norm_axis"),
    [
        (halves, -1),
        (neighbours, None),
        (partial, None),
        (after_a_class_token, None),
        (between_registers, -1),
    ],
)
def test_the_kernels_rotate(serve, rotate, norm_axis):
    layer, module = imported(rotate, norm_axis, is_dynamic=False)
    assert len(report_on(models.compiled(*module)).launches) == 2
    assert_right(serve(*module), layer, [150])


@pytest.mark.parametrize("rotate", [halves, two_products, neighbours, partial, scaled, by_length])
def test_each_spelling_is_fused_at_any_length(rotate):
    layer, module = imported(rotate, None, is_dynamic=True)
    *tables, projection, attention = report_on(models.compiled(*module)).launches
    assert (projection, attention) == ("dense_bias_rotary", "attention")
    # A table that no length changes is computed at load, and only repeated for each sequence.
    assert (len(tables) == 1) == (rotate is not by_length)
    assert_right(models.serve_on_cpu(*module), layer, [2, 41, 150])


@pytest.mark.parametrize(
    ("rotate", "norm_axis", "is_dynamic", "reason"),
    [
        (mirrored, None, False, "paired neither as neighbours nor as halves"),
        (class_token_moved, None, False, "not those of one tensor, in their order"),
        (after_a_class_token, None, True, "off a sequence of dynamic length"),
        (by_head, None, False, "differ from head to head"),
        (halves, -2, False, "multiplied by two tables"),
    ],
)
def test_a_near_miss_stays_right_and_says_why(rotate, norm_axis, is_dynamic, reason):
    layer, module = imported(rotate, norm_axis, is_dynamic)
    report = report_on(models.compiled(*module))
    assert not [name for name in report.launches if "rotary" in name]
    assert [line for line in report.unfused if line.startswith("rotary") and reason in line]
    assert_right(models.serve_on_cpu(*module), layer, [150])
