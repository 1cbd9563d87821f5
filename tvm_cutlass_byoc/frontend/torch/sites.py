"""What a converter knows of the op that it converts.

A converter takes a `Site` and then the op's own arguments, as `arguments` matches them. A tensor is
a value of the builder, and a size is an integer or a SymPy expression. Its result is cast to
PyTorch's type.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ..tracing.elementwise import cast
from ..tracing.values import Value, constant
from .calls import dtype_name

Converter: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Site:
    node: torch.fx.Node
    values: Mapping[torch.fx.Node, Any]  # What each earlier node has become.

    @property
    def dtype(self) -> str:
        """The type of the result, or of the first of several."""
        traced = self.node.meta["val"]
        return dtype_name((traced[0] if isinstance(traced, tuple | list) else traced).dtype)

    def traced(self, position: int) -> Any:
        """An argument as PyTorch saw it: a tensor with no data, or a number."""
        return torch.fx.map_arg(self.node.args[position], lambda node: node.meta["val"])

    def tensor(self, x: Any, dtype: str | None = None) -> Value:
        """A tensor, a size or a number as a tensor of `dtype`, by default the result's."""
        dtype = dtype or self.dtype
        if isinstance(x, bool | int | float):
            return constant(x, dtype)
        return cast(x if isinstance(x, Value) else constant(x, "int64"), dtype)


def each(names: str, converter: Converter) -> dict[str, Converter]:
    """Rows of a table, for ops that share a converter."""
    return dict.fromkeys(names.split(), converter)


def axes_of(x: Value, dim: int | Sequence[int] | None) -> list[int] | None:
    """For a reduction. PyTorch takes no axes for all of them, and lets a scalar have an axis."""
    return (([dim] if isinstance(dim, int) else list(dim or ())) or None) if x.shape else None
