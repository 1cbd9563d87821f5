"""Compares a build's first call with PyTorch's, on the same inputs."""

from collections.abc import Sequence

import numpy as np
import torch
import tvm

from ..frontend.torch.calls import to_numpy
from ..runtime.manifest import Manifest
from ..workloads.mask import MASKED
from .comparison import LIMITS, CheckFailed, error_of, limit_for, usual_limit

_CHECKED_VALUES = 1 << 20  # The most that is read of one output.


def require_close(
    manifest: Manifest,
    mod: tvm.IRModule,
    found: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
) -> None:
    # PyTorch rounds too, and its float32 convolutions keep only float16's digits.
    limit = 2 * max(usual_limit(manifest, mod), LIMITS["float16"])
    for number, pair in enumerate(zip(found, expected, strict=True)):
        ours, theirs = (to_numpy(each.flatten()[:_CHECKED_VALUES]) for each in pair)
        kept = np.isfinite(theirs) & ~((theirs <= MASKED) & (ours <= MASKED))
        kept &= (ours != 0) | (not manifest.drops_padding)
        error = error_of(ours[kept], theirs[kept])
        if not error <= limit_for(ours[kept], theirs[kept], limit, mod):
            raise CheckFailed(f"output {number} of its build is {error:.1e} off PyTorch's")
