"""A module, as it is now, compiled for one kind of call: these arguments, with these ranks."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.utils import _pytree as pytree  # transformers registers its outputs with this one.

from ..build_cache import cached_model
from ..checking.first_call import require_close
from ..errors import CutlassError, Overflow
from ..frontend.huggingface.live_calls import Limits, LiveCall
from ..frontend.torch.calls import to_numpy
from ..runtime.arguments import check_shapes
from ..runtime.model import gpu_of
from .changes import Ledger
from .stats import Declined, declining

_KNOWN_SHAPES = 1024


@dataclass
class Settings:
    """The arguments of `optimize`, which the towers of one model share."""

    limits: Limits
    dtype: str | None
    options: Mapping[str, Any]
    ledger: Ledger


class CallBuild:
    def __init__(
        self, module: Any, call: LiveCall, tensors: Sequence[Any], settings: Settings, earlier: Any
    ) -> None:
        self._module, self.has_chosen_type = module, call.has_chosen_type
        self.shapes, gpu = [x.shape for x in tensors], gpu_of(next(module.parameters()).device)
        leaves, self._structure = pytree.tree_flatten(call.result, _is_cache)
        if odd := [x for x in leaves if not (x is None or torch.is_tensor(x) or _is_cache(x))]:
            raise Declined(f"it returns a {type(odd[0]).__name__}")
        # Each leaf of the result is a tensor's type, True for a cache, or None.
        self._leaves = [x.dtype if torch.is_tensor(x) else _is_cache(x) or None for x in leaves]
        with declining():
            mod, params = call.imported(settings.limits, [each.shapes for each in earlier])
            options = _with_calibration(settings.options, mod, tensors)
            self._model = cached_model(mod, params, params, gpu, options)
        manifest = self._model.manifest
        # PyTorch would have had the range, so an overflow must not pass unseen.
        self._waits = (call.dtype == "float16" != call.own_dtype) or manifest.is_float8
        batch, specs = manifest.inputs[0].shape[:1], (*manifest.inputs, *manifest.outputs)
        by_row = batch and all(x.shape[:1] == batch and batch[0] not in x.shape[1:] for x in specs)
        self._most = by_row and settings.limits.batch and settings.limits.batch[1]
        in_ranges = functools.partial(_is_in_ranges, manifest, self._most)
        self._has_ranges_for = functools.lru_cache(_KNOWN_SHAPES)(in_ranges)
        if options.get("check", True) and self.takes(tensors):
            expected = list(filter(torch.is_tensor, leaves))
            with declining(), contextlib.suppress(Overflow):
                found = self._outputs(tensors)
                self._model.synchronize()
                require_close(manifest, mod, found, expected)

    def takes(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._has_ranges_for(tuple(x.shape for x in tensors))

    def run(self, args: Any, keywords: Any, tensors: Sequence[torch.Tensor]) -> Any:
        outputs = iter(self._outputs(tensors))
        leaves = [
            _LateCache(self._module, args, keywords) if x is True else x and next(outputs).to(x)
            for x in self._leaves
        ]
        return pytree.tree_unflatten(leaves, self._structure)

    def _outputs(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._most and len(tensors[0]) > self._most:
            pieces = zip(*(tensor.split(self._most) for tensor in tensors), strict=True)
            return list(map(torch.cat, zip(*map(self._outputs, pieces), strict=True)))
        return self._model(*tensors)

    def wait(self) -> None:
        if self._waits:
            self._model.synchronize()


class _LateCache(transformers.Cache):
    """The key-value cache that a decoder returns unasked. PyTorch computes it at its first use."""

    def __init__(self, module: Any, args: Any, keywords: Any) -> None:
        self._call = module, *pytree.tree_map_only(torch.Tensor, torch.clone, (args, keywords))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return _LateCache
        module, args, keywords = object.__getattribute__(self, "_call")
        with torch.no_grad():
            result = module.forward(*args, **keywords | {"use_cache": True})
        cache = next(filter(_is_cache, pytree.tree_leaves(result, _is_cache)))
        self.__dict__, self.__class__ = vars(cache), type(cache)
        return getattr(self, name)


def _is_in_ranges(manifest: Any, most_rows: Any, shapes: Sequence[Any]) -> bool:
    """A batch past `most_rows` runs in pieces."""
    if most_rows and len({shape[0] for shape in shapes}) == 1:
        shapes = [(min(shape[0], most_rows), *shape[1:]) for shape in shapes]
    try:
        check_shapes(manifest, shapes)
    except CutlassError:
        return False
    return True


def _with_calibration(options: Mapping[str, Any], mod: Any, tensors: Sequence[Any]) -> Any:
    """A build in fp8 takes the inputs that it has. This call's real numbers stand in for none."""
    names = [var.name for var in mod["main"].params[: len(tensors)]]
    if batches := options.get("calibration"):
        return {**options, "calibration": [{n: x[n] for n in names if n in x} for x in batches]}
    if options.get("quantize") and any(x.is_floating_point() for x in tensors):
        return {**options, "calibration": [dict(zip(names, map(to_numpy, tensors), strict=True))]}
    return options


def _is_cache(value: Any) -> bool:
    return isinstance(value, transformers.Cache)
