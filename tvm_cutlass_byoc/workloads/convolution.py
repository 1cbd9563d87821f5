"""Windows that slide over images of [batch, height, width, channels]."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from .base import Workload
from .dtypes import as_factor
from .gemm import Gemm
from .sizes import Size
from .trees import Tree
from .views import COLUMN, INNER, ROW, View


@dataclass(frozen=True)
class Sliding:
    """How a window moves along one axis."""

    size: int
    stride: int
    before: int  # Padding.
    after: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def taps(self, length: int) -> list[slice]:
        """For each element of the window, the places in the padded axis that it visits."""
        reach = max(length + self.before + self.after - self.span + 1, 0)
        firsts = range(0, self.span, self.dilation)
        return [slice(first, first + reach, self.stride) for first in firsts]


Windows = tuple[Sliding, Sliding]  # Down and across.


@dataclass(frozen=True)
class Convolution(Gemm):
    """An implicit GEMM, with a row for each pixel of the result and a matrix for each group.

    `a` has the sizes of the matrix of patches, which is never stored. Its strides only say how a
    pixel's channels are aligned. K runs over a window's rows, then its columns, then the channels.
    """

    image: View = field(kw_only=True)
    windows: Windows = field(kw_only=True)

    __hash__ = Gemm.__hash__

    @property
    def groups(self) -> int:
        return self.a.shape[INNER].coefficient

    @property
    def channels(self) -> int:
        """The channels that one group reads."""
        return self.image.shape[COLUMN].coefficient // self.groups

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.a, self.b, self.image, *self.epilogue.views)

    @property
    def fused_ops(self) -> list[str]:
        return ["conv2d", *self.epilogue.ops]

    @property
    def stored_name(self) -> str:
        return super().stored_name.replace("batch_matmul", "conv2d")

    @property
    def stored_variant(self) -> Any:
        return list(map(astuple, self.windows))

    def by_token(self) -> tuple[list[View], list[View]]:
        return [], []

    def dimensions(self) -> dict[str, Size]:
        groups = {"groups": self.batch} if self.groups > 1 else {}
        return {**groups, "m": self.m, "n": self.n, "k": self.k, **_dimensions(self.windows)}

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        filters = self.b.of(arrays, values)[0]
        product = convolve(self.image.of(arrays, values), filters, self.windows)
        return self.epilogue.evaluate([product[None]], arrays, values)


@dataclass(frozen=True)
class Depthwise(Workload):
    """Each channel's window on its own: a weighted sum or, with no filter, a pool."""

    image: View
    filter: View | None  # (1, 1, taps, channels)
    epilogue: Tree
    windows: Windows
    reduction: str  # "sum", "max" or "mean". A mean counts the padding.

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.image, *filter(None, [self.filter]), *self.epilogue.views)

    @property
    def work(self) -> Size:
        return self.outputs[0].shape[ROW] * self.image.shape[COLUMN]

    @property
    def trees(self) -> dict[str, Tree]:
        return {"Epilogue": self.epilogue}

    @property
    def stored_name(self) -> str:
        return "depthwise" if self.filter else f"{self.reduction}_pool"

    @property
    def stored_variant(self) -> Any:
        return list(map(astuple, self.windows))

    @property
    def fused_ops(self) -> list[str]:
        return [self.stored_name, *self.epilogue.ops]

    def dimensions(self) -> dict[str, Size]:
        _, _, pixels, channels = self.outputs[0].shape
        return {"pixels": pixels, "channels": channels, **_dimensions(self.windows)}

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        is_max = self.reduction == "max"
        taps = _taps(self.image.of(arrays, values), self.windows, -np.inf if is_max else 0)
        if self.filter:
            taps = map(np.multiply, taps, as_factor(self.filter.of(arrays, values)[0, 0]))
        total = functools.reduce(np.maximum if is_max else np.add, taps)
        count = self.windows[0].size * self.windows[1].size if self.reduction == "mean" else 1
        return self.epilogue.evaluate([total[None, None] / count], arrays, values)


def convolve(image: np.ndarray, filters: np.ndarray, windows: Windows) -> np.ndarray:
    """An NHWC image and filters of [groups, outputs, K] give [groups, pixels, outputs]."""
    groups, channels = len(filters), image.shape[COLUMN] // len(filters)
    parts = np.split(as_factor(filters).swapaxes(1, 2), filters.shape[2] // channels, 1)
    taps = (x.reshape(len(x), groups, channels).swapaxes(0, 1) for x in _taps(image, windows, 0))
    return functools.reduce(np.add, map(np.matmul, taps, parts))


def _dimensions(windows: Windows) -> dict[str, Size]:
    down, across = windows
    return {"window": Size(down.size * across.size), "stride": Size(across.stride)}


def _taps(image: np.ndarray, windows: Windows, fill: float) -> Iterator[np.ndarray]:
    """For each element of the window, what it reads at every position: [pixels, channels]."""
    widths = [(0, 0), *((each.before, each.after) for each in windows), (0, 0)]
    padded = np.pad(as_factor(image), widths, constant_values=fill)
    for rows, columns in itertools.product(*map(Sliding.taps, windows, image.shape[1:3])):
        yield padded[:, rows, columns].reshape(-1, image.shape[COLUMN])
