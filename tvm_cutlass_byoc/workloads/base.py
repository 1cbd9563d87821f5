"""What every workload has: a signature, operands, and a NumPy reference."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from .dtypes import rounded
from .sizes import Shape, Size
from .trees import Tree
from .views import Declined, View

T = TypeVar("T")


@dataclass(frozen=True)
class Buffer:
    """An argument of the external call: a contiguous tensor or, with no dtype, a bare shape."""

    shape: Shape
    dtype: str | None
    constant: bool = False  # It is a weight, and so comes from memory and not from L2.
    is_early: bool = False  # No kernel in flight writes it, so it may be read before the wait.


@dataclass(frozen=True)
class Symbol:
    name: str  # The model's own. It never reaches generated code as code.
    low: int = 0
    high: int | None = None


@dataclass(frozen=True)
class Signature:
    buffers: tuple[Buffer, ...]  # The inputs, then the outputs, then any workspace.
    symbols: tuple[Symbol, ...] = ()
    has_workspace: bool = False
    packing: int | None = None  # The buffer that kernels/common/call.h knows as Call::packing.

    def locate(self, symbol: int) -> tuple[int, int]:
        """The buffer and axis that give a symbol its value."""
        bare = Size(1, (symbol,))
        for index, buffer in enumerate(self.buffers):
            if bare in buffer.shape:
                return index, buffer.shape.index(bare)
        raise Declined(f"no argument gives the size {self.symbols[symbol].name}")

    def values(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[symbol.name] for symbol in self.symbols)

    def bind(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        places = map(self.locate, range(len(self.symbols)))
        return [shapes[buffer][axis] for buffer, axis in places]

    @property
    def size_names(self) -> list[str]:
        """What generated code calls the symbols."""
        return [f"size{number}" for number in range(len(self.symbols))]

    @property
    def workspace_bytes(self) -> int:
        return self.buffers[-1].shape[0].coefficient if self.has_workspace else 0


@dataclass(frozen=True)
class Workload(ABC):
    """One external call. Every view has four axes: outer, inner, row and column."""

    signature: Signature
    outputs: tuple[View, ...]

    @property
    @abstractmethod
    def inputs(self) -> tuple[View, ...]:
        """In the order that the kernel takes them."""

    @property
    @abstractmethod
    def work(self) -> Size:
        """The measure by which a dynamic build chooses among its kernels."""

    @property
    @abstractmethod
    def stored_name(self) -> str:
        """Its name in the keys of tuning logs, so it must never change."""

    @property
    @abstractmethod
    def fused_ops(self) -> list[str]:
        """The ops that it stands for, for people."""

    @abstractmethod
    def dimensions(self) -> dict[str, Size]:
        """The sizes that people know it by."""

    @abstractmethod
    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        """The outputs, before they are rounded to their types."""

    @property
    def dtype(self) -> str:
        """The type that people know it by."""
        return self.inputs[0].dtype

    @property
    def scalar(self) -> float:
        """The one number that the kernel takes at run time."""
        return 0.0

    @property
    def length(self) -> Size | None:
        """A factor of `work` that changes the best kernel even where the work stays the same."""
        return None

    @property
    def flops(self) -> int:
        """The floating-point operations of a static workload's matrix products."""
        return 0

    @property
    def can_be_timed(self) -> bool:
        """Whether random values are legal in all its operands."""
        return True

    @property
    def label(self) -> str:
        """A short name for people, such as dense_bias_gelu."""
        return self.stored_name

    @property
    def stored_variant(self) -> Any:
        """What else the key of a tuning log must hold, that operands and trees do not say."""
        return False

    @property
    def trees(self) -> dict[str, Tree]:
        """By the name that its kernel knows each under. The last gives the outputs."""
        return {}

    @property
    def parts(self) -> tuple["Workload", ...]:
        """The calls that can run in its place."""
        return ()

    @property
    def placed_parts(self) -> tuple["Workload", ...]:
        """The parts, with the buffers of this call."""
        return ()

    @property
    def operands(self) -> tuple[View, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def written(self) -> tuple[View, ...]:
        """All that a kernel stores."""
        return self.outputs

    def by_token(self) -> tuple[list[View], list[View]]:
        """The operands that differ from token to token, and the rest. Empty if it skips none."""
        return [], []

    def typical_magnitude(self, buffer: int) -> float:
        """The size of a buffer's values in a model whose activations are near 1."""
        return 1.0

    def typical_values(self, buffer: int) -> np.ndarray | None:
        """The contents of a static workload's buffer, where random ones would change its work."""
        return None

    def useful_workspace_bytes(self) -> int:
        """How much scratch memory to ask TVM for, before any GPU is known."""
        return 0

    def with_preferred_layout(self) -> tuple[Self, list[int]]:
        """The workload as it would like its weights stored, and which of them are transposed."""
        return self, []

    def with_signature(self, **changes: Any) -> Self:
        return replace(self, signature=replace(self.signature, **changes))

    def with_weights(self, weights: Container[int], early: Container[int]) -> Self:
        buffers = enumerate(self.signature.buffers)
        flagged = (replace(b, constant=n in weights, is_early=n in early) for n, b in buffers)
        return self.with_signature(buffers=tuple(flagged))

    def with_workspace(self, size: int | None = None) -> Self:
        size = self.useful_workspace_bytes() if size is None else size
        buffers = (*self.signature.buffers, Buffer((Size(size),), "uint8"))
        return self.with_signature(buffers=buffers, has_workspace=True) if size else self

    def number_of(self, operand: View | None) -> int:
        """Its place among the operands, as a kernel's config gives it: -1 for none."""
        return self.operands.index(operand) if operand else -1

    def placed(self, numbers: Sequence[int], signature: Signature) -> Self:
        """The workload within another signature, in which its buffers have these numbers."""
        moved = mapped(self, View, lambda view: replace(view, buffer=numbers[view.buffer]))
        return replace(moved, signature=signature)

    def at(self, values: Sequence[int]) -> Self:
        """The static workload that these values of the symbols give."""
        static = mapped(self, Size, lambda size: Size(size.at(values)))
        return mapped(static, Signature, lambda signature: replace(signature, symbols=()))

    def describe(self) -> str:
        names = [symbol.name for symbol in self.signature.symbols]
        sizes = [f"{axis}={size.spell(names)}" for axis, size in self.dimensions().items()]
        return " ".join([self.label, self.dtype, *sizes])

    def reference(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> None:
        """Fill the output buffers, as a kernel would."""
        with np.errstate(all="ignore"):
            for view, result in zip(self.outputs, self.compute(arrays, values), strict=True):
                view.of(arrays, values)[...] = rounded(result, view.dtype)


def mapped(part: Any, kind: type[T], change: Callable[[T], T]) -> Any:
    """A copy of a workload, or of a part of one, with each value of this kind changed."""
    if isinstance(part, kind):
        return change(part)
    if isinstance(part, Size | str | int | None):
        return part
    if isinstance(part, tuple):
        return tuple(mapped(item, kind, change) for item in part)
    if is_dataclass(part) and not isinstance(part, type):
        names = _names(type(part))
        return type(part)(**{name: mapped(getattr(part, name), kind, change) for name in names})
    return part


@functools.cache
def _names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]
