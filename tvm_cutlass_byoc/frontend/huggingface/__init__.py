"""HuggingFace models, unmodified, through `torch.export`."""

from __future__ import annotations

import os

import numpy as np
import torch
import tvm

from tvm_cutlass_byoc.frontend import precision
from tvm_cutlass_byoc.frontend.huggingface.exporting import export
from tvm_cutlass_byoc.frontend.huggingface.inputs import Extent, describe_inputs
from tvm_cutlass_byoc.frontend.huggingface.loading import load_model
from tvm_cutlass_byoc.frontend.huggingface.translating import translate

__all__ = ["from_huggingface", "load_model"]


def from_huggingface(
    model: str | os.PathLike[str] | torch.nn.Module,
    batch: Extent = 1,
    seq: Extent = 128,
    dtype: str | None = "float16",
) -> tuple[tvm.IRModule, dict[str, np.ndarray]]:
    """Import a model given by hub name, folder or module.

    `batch` and `seq` are each a size, or a `(low, high)` range for a dynamic dimension. Image
    models ignore `seq`. A `dtype` of None keeps the model's own.
    """
    dtype = dtype and precision.check_dtype(dtype)
    module = load_model(model)
    inputs = describe_inputs(module, batch, seq)
    program, output_names = export(module, inputs)
    mod, views = translate(program, inputs, output_names)
    mod, params = precision.convert(mod, views, dtype)
    if isinstance(model, torch.nn.Module):
        # What conversion did not copy is still the caller's memory.
        params = {k: v.copy() if v is views[k] else v for k, v in params.items()}
    return mod, params
