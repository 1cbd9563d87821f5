"""Random programs whose rows pick their matrices, against PyTorch."""

import random

import pytest
import torch
from torch.nn import functional

from tests.support import models
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.workloads import GroupedGemm

GROUPS, WIDTH = 4, 16
# Each takes [tokens, picks, WIDTH] to that shape. Only some treat each row alone.
STEPS = [
    lambda m, y, ids: (m.weight[ids] @ y[..., None])[..., 0],
    lambda m, y, ids: (y[..., None, :] @ m.weight[ids]).squeeze(-2),
    lambda m, y, ids: torch.einsum("tpnk,tpk->tpn", m.weight[ids], y),
    lambda m, y, ids: (m.weight.mT[ids.clamp(0, GROUPS - 1)] @ y[..., None])[..., 0],
    lambda m, y, ids: (m.weight[ids.flip(1)] @ y[..., None])[..., 0],
    lambda m, y, ids: (m.weight[ids[:, :1]] @ y[..., None])[..., 0],
    lambda m, y, ids: (m.weight[ids] @ y[:, :1, :, None])[..., 0],
    lambda m, y, ids: (m.weight[ids.T] @ y.transpose(0, 1)[..., None])[..., 0].transpose(0, 1),
    lambda m, y, ids: functional.glu((m.wide[ids] @ y[..., None])[..., 0]),
    lambda m, y, ids: (z := (m.wide[ids] @ y[..., None])[..., 0])[..., 1::2] * z[..., ::2].tanh(),
    lambda m, y, ids: y + m.bias[ids],
    lambda m, y, ids: y * m.bias[ids][..., :1] + m.bias[0],
    lambda m, y, ids: y * m.bias[: ids.shape[1]],
    lambda m, y, ids: y + y[:, :1] - y[:1],
    lambda m, y, ids: y * ids[..., None] + y.mean(-1, keepdim=True),
    lambda m, y, ids: y.transpose(0, 1).reshape(y.shape),
    lambda m, y, ids: y.unflatten(-1, (4, 4)).mT.flatten(-2).half().float(),
    lambda m, y, ids: y.relu(),
]


class Program(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed).choice
        self.steps = [choose(STEPS[:10]), choose(STEPS), choose(STEPS[10:]), choose(STEPS[:10])]
        self.weight = torch.nn.Parameter(torch.randn(GROUPS, WIDTH, WIDTH) / 4)
        self.wide = torch.nn.Parameter(torch.randn(GROUPS, 2 * WIDTH, WIDTH) / 4)
        self.bias = torch.nn.Parameter(torch.randn(GROUPS, WIDTH))
        self.shown = choose(range(4))

    def forward(self, x, ids):
        values = [x[:, None].expand(-1, ids.shape[1], -1)]
        for step in self.steps:
            values.append(step(self, values[-1], ids))
        return values[-1].sum(1), values[1 + self.shown]


@pytest.mark.parametrize("seed", range(16))
def test_the_values_are_pytorchs(seed):
    torch.manual_seed(seed)
    program, picks = Program(seed).requires_grad_(False), 1 + seed % 3
    tokens = (1, picks, WIDTH, 7)[seed % 4]
    x, ids = torch.randn(tokens, WIDTH), torch.randint(-GROUPS, GROUPS, (tokens, picks))
    shapes = {"x": [(1, 20), WIDTH], "ids": [(1, 20), picks]} if tokens == 7 else None
    module = from_torch(program, (x, ids), shapes)
    run = models.serve_on_cpu(*module)
    for found, expected in zip(run(x=x.numpy(), ids=ids.numpy()), program(x, ids), strict=True):
        assert models.relative_error(found, expected) < 1e-3
    assert any(isinstance(each, GroupedGemm) for each in models.workloads_in(*module))
