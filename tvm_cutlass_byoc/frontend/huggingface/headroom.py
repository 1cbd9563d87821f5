"""Chooses between float16 and bfloat16, from the sizes that a model's tensors reach in a call."""

import math
import warnings
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...workloads.mask import MASK_FILL

# Other inputs reach other sizes, so float16 must have this much room at both ends of its range.
HEADROOM = 4
_HALF = torch.finfo(torch.float16)


class Headroom:
    """`lack` says where float16 has too little, or is None."""

    def __init__(self, module: torch.nn.Module, wide_weights: Set[str]) -> None:
        """The layers of `wide_weights` give float32, and the residual that they join keeps it."""
        self._module, self._wide_weights = module, wide_weights
        self.lack: str | None = None
        for name, weight in module.named_parameters():
            if (peak := _peak(weight)) > _HALF.max:
                self.lack = self.lack or f"the weight {name} reaches {peak:.3g}"

    def choose(self) -> str:
        if self.lack:
            warnings.warn(
                f"{type(self._module).__name__} computes in bfloat16, since float16 may lack room: "
                f"{self.lack}. Pass a dtype to choose for yourself.",
                stacklevel=5,
            )
        return "bfloat16" if self.lack else "float16"

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Looks at the hidden states that enter and leave each layer, in a copy of it too."""
        with ExitStack() as hooks:
            for name, layer in self._module.named_modules():
                if isinstance(layer, torch.nn.Linear) or not self._wide_weights:
                    # A copy of the module would copy a bound method's object, but not a closure.
                    hook = layer.register_forward_hook(lambda *x, name=name: self._look(name, *x))
                    hooks.enter_context(hook)
            yield

    def _look(self, name: str, layer: torch.nn.Module, args: tuple[Any, ...], result: Any) -> None:
        entering, leaving = (
            _peak(args),
            _peak(result) * (f"{name}.weight" not in self._wide_weights),
        )
        has_weights = next(layer.parameters(recurse=False), None) is not None
        if (peak := max(entering, leaving)) * HEADROOM > _HALF.max:
            self.lack = self.lack or f"the values of {name or 'its outputs'} reach {peak:.3g}"
        elif has_weights and 0 < entering < _HALF.tiny * HEADROOM:
            self.lack = self.lack or f"the values of {name} reach only {entering:.3g}"


def _peak(value: Any) -> float:
    """The largest magnitude in a tensor, or in the first of several. A mask's fill has none."""
    if isinstance(value, tuple | list | dict):
        return _peak(next(iter(value.values() if isinstance(value, dict) else value), None))
    if not (torch.is_tensor(value) and value.is_floating_point() and value.numel()):
        return 0.0
    low, high = map(float, torch.aminmax(value.detach()))
    return max((abs(end) for end in (low, high) if MASK_FILL < end < math.inf), default=0.0)
