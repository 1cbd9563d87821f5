"""A gated MLP writes only its product, and the norm before it folds."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import models
from tvm_cutlass_byoc.frontend import from_torch

WIDTH = 136
GATES = {
    "two weights": lambda m, x: functional.silu(m.gate(x)) * m.up(x),
    "halves": lambda m, x: geglu(*m.packed(x).chunk(2, -1)),
    "neighbours": lambda m, x: geglu(m.packed(x)[..., ::2], m.packed(x)[..., 1::2]),
    "glu": lambda m, x: functional.glu(m.packed(x)),
}


def geglu(up, gate):
    return up * functional.gelu(gate)


class Block(torch.nn.Module):
    """Two pre-norm layers, so that the second norm reads what a GEMM wrote."""

    def __init__(self, gate, norm, inner):
        super().__init__()
        self.apply_gate, self.norm = gate, norm(WIDTH)
        self.gate, self.up = torch.nn.Linear(WIDTH, inner), torch.nn.Linear(WIDTH, inner, False)
        self.packed, self.down = torch.nn.Linear(WIDTH, 2 * inner), torch.nn.Linear(inner, WIDTH)

    def forward(self, x):
        for _ in range(2):
            x = x + self.down(self.apply_gate(self, self.norm(x)))
        return x


def check(serve, gate, norm, inner=200, dtype="float16"):
    torch.manual_seed(0)
    block = models.perturb(Block(GATES[gate], norm, inner)).requires_grad_(False)
    block.down.weight *= 8  # The layers outweigh the residual.
    x = (np.random.default_rng(0).standard_normal((3, 50, WIDTH)) + 2).astype(dtype)
    example = torch.from_numpy(x.astype("float32"))
    module = from_torch(block, (example,), None, dtype)
    limit = {"float16": 1.5e-3, "bfloat16": 1.2e-2}[dtype]
    assert models.relative_error(serve(*module)(x=x)[0], block(example)) < limit
    return module


@pytest.mark.parametrize(
    ("gate", "norm", "dtype"),
    [("two weights", torch.nn.RMSNorm, "bfloat16"), ("halves", torch.nn.LayerNorm, "float16")],
)
def test_the_kernels_gate(serve, gate, norm, dtype):
    first, _, second, _ = models.workloads_in(*check(serve, gate, norm, dtype=dtype))
    assert first.is_paired
    assert second.moments


@pytest.mark.parametrize("gate", GATES)
def test_each_spelling_is_one_gemm(gate):
    kernels = models.kernels_of(*check(models.serve_on_cpu, gate, torch.nn.RMSNorm))
    assert [name.startswith("dense_gated_rms") for name in kernels] == [True, False] * 2


def test_an_odd_width_is_padded_and_paired():
    module = check(models.serve_on_cpu, "two weights", torch.nn.RMSNorm, inner=204)
    assert [w.n.coefficient for w in models.workloads_in(*module) if w.is_paired] == [2 * 208] * 2
