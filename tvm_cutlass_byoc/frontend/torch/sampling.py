"""Runs a module in float32 on the CPU, for the sample that a build is checked against."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch

from ..sample import Sample
from .calls import ModuleCall
from .exporting import own_copy

ENGINE = "PyTorch in float32"
_COMMON_SHARE = 0.01  # Rarer values tie in fewer places than the check allows to differ.
_BATCH, _LENGTH = 2, 32


def sample_of(call: ModuleCall, dtype: str | None, sorts: bool) -> Sample | None:
    """On the examples, with dynamic sizes cut down. None if the module does not run in float32."""
    batches = {tensor.shape[0] for tensor in call.inputs.values() if len(tensor.shape) > 1}
    modest = {
        symbol: min(size, max(_BATCH if symbol in batches else _LENGTH, symbol.bounds[0]))
        for symbol, size in call.sample_sizes().items()
        if symbol.bounds
    }
    for sizes in (modest, {}) if modest else ({},):
        tensors = list(map(_widened, call.samples(sizes)))
        tensors = list(map(_without_ties, tensors)) if sorts else tensors
        inputs = {name: x.numpy().copy() for name, x in zip(call.inputs, tensors, strict=True)}
        outputs = outputs_of(call.module, lambda wide, x=tensors: replace(call, module=wide).run(x))
        if outputs is not None:
            return Sample(ENGINE, inputs, list(outputs.values()), is_converted=dtype is not None)
    return None


def outputs_of(
    module: torch.nn.Module, run: Callable[..., Mapping[str, torch.Tensor]]
) -> dict[str, np.ndarray] | None:
    """What `run` gives for a copy of the module in float32. None if the module refuses."""
    wide = own_copy(module).float()
    for buffer in wide.buffers():  # The copy shares the user's, and a call may write to one.
        buffer.data = buffer.data.clone()
    try:
        with torch.no_grad():
            return {name: _widened(x.detach()).numpy() for name, x in run(wide).items()}
    except Exception:  # Whatever the model's own code raises.
        return None


def _without_ties(tensor: torch.Tensor) -> torch.Tensor:
    """A common value, such as an example's zeros, gives ties, which a sort may put in any order."""
    if not tensor.is_floating_point():
        return tensor
    _, kinds, counts = tensor.unique(return_inverse=True, return_counts=True)
    if len(counts) == 2:  # Two values make a mask.
        return tensor
    is_common = counts[kinds] > max(1, _COMMON_SHARE * tensor.numel())
    return tensor + is_common * torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
