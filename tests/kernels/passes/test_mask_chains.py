"""A fill replaces what came before it, and a finite mask stays finite, as in PyTorch."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import models
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.workloads import Attention

TOKENS, HEAD = 8, 16
LOWEST = torch.finfo(torch.float32).min
VALUES = (-torch.inf, LOWEST, -1e20, -1e9, -1e9, -65504.0, -1e4)
POSITIONS = np.arange(TOKENS)
MASK = np.array([POSITIONS >= 3, POSITIONS < 5, POSITIONS < 0], "int64")


class Chains(torch.nn.Module):
    """A chain has a scale, whether it makes a bias for the fused op, and steps.

    A step fills or adds a value in the places that it names, or adds a bias by distance.
    """

    def __init__(self, chains):
        super().__init__()
        self.chains = chains

    def forward(self, q, k, v, mask):
        positions = torch.arange(q.shape[2])
        distance, pad = positions - positions[:, None], mask[:, None, None] == 0
        places = {"future": distance > 0, "far": distance.abs() > 1, "pad": pad}
        places["either"] = places["future"] | pad

        def run(x, steps):
            for kind, place, value in steps:
                if kind == "fill":
                    x = torch.where(places[place], value, x)
                elif kind == "add":
                    x = x + torch.where(places[place], value, 0.0)
                else:
                    x = x - 0.25 * distance.abs()
            return x

        def attend(number, scale, is_fused, steps):
            own = q * (1 + number / 64)  # Two chains that shared their scores would not fuse.
            if is_fused:
                bias = run(torch.zeros(TOKENS, TOKENS), steps)
                return functional.scaled_dot_product_attention(own, k, v, bias, scale=scale)
            return run(own @ k.mT * scale, steps).softmax(-1) @ v

        return tuple(attend(number, *chain) for number, chain in enumerate(self.chains))


def random_chains(seed, count):
    choose = random.Random(seed).choice

    def step(scale, is_fused):
        kind, value = choose(["fill", "fill", "add", "add", "slope"]), choose(VALUES)
        # Added to large scores, -1e9 leaves only the noise of their rounding.
        is_noise = scale > 1 and value == -1e9 and (is_fused or kind == "add")
        return kind, choose(["future", "far", "pad", "either"]), -3e4 if is_noise else value

    kinds = [(choose([0.25, 1e4]), choose([False, False, True])) for _ in range(count)]
    return [(*kind, [step(*kind) for _ in range(choose([1, 2, 2, 3, 4]))]) for kind in kinds]


def imported(chains, dtype=None):
    generator = torch.Generator().manual_seed(0)
    # Every product is exact in every type.
    q, k, v = torch.randint(-4, 5, (3, len(MASK), 2, TOKENS, HEAD), generator=generator) / 4
    inputs = {"q": q, "k": k + torch.arange(TOKENS)[:, None] / 64, "v": v}
    inputs["mask"] = torch.from_numpy(MASK)
    model = Chains(chains)
    return from_torch(model, inputs, dtype=dtype), inputs, model(**inputs)


def assert_right(serve, chains, dtype=None, limit=2e-3):
    module, inputs, expected = imported(chains, dtype)
    found = serve(*module)(**{name: x.numpy() for name, x in inputs.items()})
    for chain, ours, theirs in zip(chains, found, map(np.asarray, expected), strict=True):
        sees_a_key = np.isfinite(theirs)
        assert models.relative_error(ours[sees_a_key], theirs[sees_a_key]) < limit, chain


IN_ORDER = [
    (0.25, False, [("fill", "future", -torch.inf), ("fill", "pad", -1e9)]),
    (0.25, False, [("fill", "future", -1e10), ("fill", "pad", -1e9)]),
    (0.25, False, [("add", "pad", LOWEST), ("fill", "future", LOWEST)]),
    (0.25, True, [("fill", "pad", -torch.inf), ("fill", "far", LOWEST)]),
    (0.25, True, [("fill", "future", LOWEST), ("fill", "pad", LOWEST)]),
    (0.25, False, [("slope", None, None), ("fill", "either", -1e9)]),
    (1e4, False, [("add", "future", -1e4)]),
    (1e4, True, [("add", "far", -1e4), ("add", "pad", -torch.inf)]),
    (1e4, False, [("fill", "pad", -1e4)]),
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_masks_in_a_row_keep_their_order_in_one_kernel(serve, dtype):
    workloads = models.workloads_in(*imported(IN_ORDER, dtype)[0])
    assert [type(each) for each in workloads] == [Attention] * len(IN_ORDER)
    assert_right(serve, IN_ORDER, dtype)


def test_random_chains_of_fills_and_added_masks(serve):
    assert_right(serve, random_chains(seed=0, count=30))
