"""A copy of a model whose transformer runs compiled, and which is used as before."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..backend.manifest.samples import batches_of
from ..build_cache import check_options
from ..errors import CutlassError
from ..frontend import precision
from ..frontend.huggingface.inputs import Extent, checked_extent
from ..frontend.huggingface.live_calls import Limits
from ..frontend.torch.exporting import own_copy
from ..runtime.model import gpu_of
from .calls import Settings
from .changes import Ledger
from .forward import CompiledForward
from .preprocessing import FastPreprocess

_TOWERS_SHARE = 0.2  # A part of a model that holds this much of its weights may be built alone.


def optimized_copy(
    model: Any, batch: Extent | None, seq: Extent | None, dtype: str | None, options: dict[str, Any]
) -> Any:
    check_options(options)
    if options.get("calibration") is not None:
        options = options | {"calibration": batches_of(options["calibration"])}
    dtype = dtype and precision.check_dtype(dtype)
    if not (isinstance(model, torch.nn.Module) and _transformers_in(model)):
        raise CutlassError(
            f"Cannot optimize a {type(model).__name__}. Pass a SentenceTransformer, a CrossEncoder "
            'or a transformers model, or use torch.compile(model, backend="tvm_cutlass").'
        )
    ranges = _range("batch", batch), _range("seq", seq)
    gpu = gpu_of(next(model.parameters()).device)
    model = own_copy(model, torch.device("cuda", gpu) if torch.cuda.is_available() else "cpu")
    for parent, transformer in _transformers_in(model):
        limits = Limits(*ranges, getattr(parent, "max_seq_length", None))
        settings = Settings(limits, dtype, options, Ledger())
        settings.ledger.own(transformer)
        for tower in _towers(transformer):
            if isinstance(vars(tower).get("forward"), CompiledForward | None):
                tower.forward = CompiledForward(tower, settings)
        if parent is not None and hasattr(parent, "preprocess"):
            parent.preprocess = FastPreprocess(parent)
    if not isinstance(model, transformers.PreTrainedModel):
        # sentence-transformers calls both at every `encode`, and each would visit every layer.
        first = next(each for each in model.modules() if [*each.parameters(recurse=False)])
        model.to, model.eval = functools.partial(_to, model, first), functools.partial(_eval, model)
    return model


def _range(name: str, extent: Extent | None) -> Any:
    """A lone size is the largest."""
    checked = None if extent is None else checked_extent(name, extent)
    return (1, checked) if isinstance(checked, int) else checked


def _towers(model: Any) -> Iterator[Any]:
    """The model, and the parts of it that a call may reach where the whole cannot be built."""
    least = _TOWERS_SHARE * sum(each.numel() for each in model.parameters())
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            yield part
            for child in part.children():
                is_stack = any(isinstance(each, torch.nn.ModuleList) for each in child.children())
                is_large = sum(each.numel() for each in child.parameters()) >= least
                yield from [child] * (is_stack and is_large and hasattr(child, "config"))


def _transformers_in(module: Any, parent: Any = None) -> list[tuple[Any, Any]]:
    """The outermost transformers models, each after the module that holds it."""
    if isinstance(module, transformers.PreTrainedModel):
        return [(parent, module)]
    return [pair for child in module.children() for pair in _transformers_in(child, module)]


def _to(model: Any, first_layer: Any, /, *args: Any, **keywords: Any) -> Any:
    is_a_device = len(args) == 1 and not keywords and isinstance(args[0], str | torch.device)
    if is_a_device and torch.device(args[0]) == next(first_layer.parameters()).device:
        return model
    return type(model).to(model, *args, **keywords)


def _eval(model: Any) -> Any:
    return model.train(False) if model.training else model
