"""A call that a program made of a module, imported with just its arguments, at wide ranges."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils import _pytree as pytree

from ...errors import CutlassError
from ...runtime.buckets import batch_bucket
from ..torch import Imported, import_call
from ..torch.calls import describe_call, dtype_name, parameter_names
from ..torch.exporting import own_copy
from . import kept_in_fp32, load_model
from .headroom import Headroom
from .inputs import max_length

HOOKS = ("_forward_pre_hooks", "_forward_hooks")  # PyTorch has no public way to list these.
_USUAL_BATCH, _USUAL_SEQ, _GROWTH = 1024, 512, 4


class Limits(NamedTuple):
    """The ranges that the user gave, and the longest text that the module's holder passes it."""

    batch: tuple[int, int] | None
    seq: tuple[int, int] | None
    longest_text: int | None


class LiveCall:
    """`result` is what PyTorch gives. With no `dtype`, a float32 module gets the one that fits."""

    def __init__(
        self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any], dtype: str | None
    ) -> None:
        self._module, self._arguments = _plain_copy(module), (args, keywords)
        self.own_dtype = dtype_name(next(module.parameters()).dtype)
        dtype = dtype or (self.own_dtype if self.own_dtype != "float32" else None)
        self.has_chosen_type = dtype is None
        headroom = Headroom(self._module, kept_in_fp32(self._module, "float16"))
        args, keywords = pytree.tree_map_only(torch.Tensor, torch.clone, self._arguments)
        with torch.no_grad(), contextlib.nullcontext() if dtype else headroom.watching():
            self.result = self._module(*args, **keywords)
        self.dtype = dtype or headroom.choose()

    def imported(self, limits: Limits, earlier: Sequence[Sequence[Any]]) -> Imported:
        """The ranges are the widest that the module allows, and hold the `earlier` shapes."""
        is_whole = isinstance(self._module, transformers.PreTrainedModel)
        wide = load_model(self._module, "float32") if is_whole else own_copy(self._module).float()
        for part in wide.modules():
            if hasattr(getattr(part, "config", None), "use_cache"):
                part.config.use_cache = False
        args, keywords = pytree.tree_map_only(torch.Tensor, _widened, self._arguments)
        example = dict(zip(parameter_names(wide), args, strict=False)) | keywords
        if len(example) != len(args) + len(keywords):
            raise CutlassError("its arguments have no names")

        def at(shapes: Mapping[str, Any]) -> Imported:
            return import_call(
                describe_call(wide, example, shapes),
                self.dtype,
                wide_weights=kept_in_fp32(wide, self.dtype),
                always_tuple=True,
                trusts_size_one=type(wide).__module__.startswith("transformers."),
            )

        for shapes in _ranges(wide, example, limits, earlier):
            with contextlib.suppress(CutlassError):
                return at(shapes)
        return at({})


def _ranges(
    module: Any, example: Mapping[str, Any], limits: Limits, earlier: Sequence[Sequence[Any]]
) -> Iterator[dict[str, list[Any]]]:
    """The batch is dynamic. At the first try, so are the length and any size that has varied."""
    shapes = {name: x.shape for name, x in example.items() if torch.is_tensor(x)}
    batch = next((shape[0] for shape in shapes.values() if shape), 1)
    lengths = {shape[1] for shape in shapes.values() if len(shape) == 2}
    longest = [limits.longest_text, hasattr(module, "config") and max_length(module)]

    def extent(number: int, axis: int, shape: Any, is_first_try: bool) -> Any:
        now = shape[axis]
        if axis == 0 and now == batch:
            return limits.batch or (1, max(_USUAL_BATCH, _GROWTH * batch_bucket(now)))
        if not is_first_try:
            return None
        if now in lengths and axis == min(len(shape) - 1, 1) and len(shape) < 4:
            roomy = max(_USUAL_SEQ, _GROWTH * batch_bucket(now))
            return limits.seq or (1, min([roomy, *(x for x in longest if x and x >= now)]))
        seen = {now, *(each[number][axis] for each in earlier)}
        return (max(min(seen) // 2, 1), 2 * batch_bucket(max(seen))) if len(seen) > 1 else None

    for is_first_try in (True, False):
        yield {
            name: [extent(number, axis, shape, is_first_try) for axis in range(len(shape))]
            for number, (name, shape) in enumerate(shapes.items())
        }


def _plain_copy(module: Any) -> Any:
    """A copy with the same weights and no stand-in. The module's own hooks run round it."""
    shell = object.__new__(type(module))
    vars(shell).update(vars(module), forward=None, **{key: OrderedDict() for key in HOOKS})
    plain = own_copy(shell, next(module.parameters()).device)
    for part in plain.modules():
        vars(part).pop("forward", None)
    return plain


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
