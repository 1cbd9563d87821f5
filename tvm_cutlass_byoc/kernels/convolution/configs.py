"""What the GEMMs' configs need to know of a convolution, and the configs of depthwise.cuh."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import Convolution, Depthwise, Gemm, GroupedGemm, Sliding
from ...workloads.dtypes import DTYPES
from ...workloads.views import COLUMN
from ..config import Config, Members, ceil_div

# TMA's im2col mode holds a window's corners in 8 bits, and steps by at most 8.
_TMA_REACH, _TMA_STRIDE = 127, 8


def patches_member(gemm: Gemm) -> str:
    """The type that says where A's elements are, as kernels/convolution/windows.cuh declares it."""
    if isinstance(gemm, GroupedGemm) and gemm.picked:
        return f"PickedRows<{gemm.number_of(gemm.ends) + 1}>"
    if not isinstance(gemm, Convolution):
        return "void"
    image, (down, across) = gemm.number_of(gemm.image), map(_window, gemm.windows)
    return f"Im2col<{image}, {gemm.groups}, {gemm.channels}, {down}, {across}>"


def tma_depth(gemm: Gemm, run_bytes: int) -> int | None:
    """The bytes of K that Hopper's main loop walks, in whole runs. None if TMA cannot load A."""
    size = DTYPES[gemm.a.dtype].bytes
    if not isinstance(gemm, Convolution):
        return max(gemm.k.coefficient, 1) * size
    (down, across), pixel = gemm.windows, gemm.channels * size
    if (gemm.groups > 1 and pixel % run_bytes) or any(
        max(each.span, each.before, each.after) > _TMA_REACH or each.stride > _TMA_STRIDE
        for each in gemm.windows
    ):
        return None
    if (across.before, across.after, across.dilation) == (0, 0, 1):  # A row is one pixel.
        return down.size * ceil_div(across.size * pixel, run_bytes) * run_bytes
    return down.size * across.size * ceil_div(pixel, run_bytes) * run_bytes


@dataclass(frozen=True)
class StripDepthwise(Config[Depthwise]):
    vector: int  # The channels that one thread takes.
    strip: int  # Its pixels of the result, which lie side by side and share their loads.

    serves = Depthwise
    stored_name = "StripDepthwise"
    version = 1
    kernel = "Depthwise", "kernels/convolution/depthwise.cuh"

    @classmethod
    def candidates(cls, layer: Depthwise, options: Options) -> Iterator[Self]:
        widest = 16 // DTYPES[layer.image.dtype].bytes
        vectors = [n for n in (8, 4, 2, 1) if n <= widest and cls(n, 1).always_takes(layer)]
        for vector in vectors[:2]:
            yield from (cls(vector, strip) for strip in (1, 2, 4, 7) if vector * strip <= 32)

    @classmethod
    def plainest(cls, layer: Depthwise, options: Options) -> Self:
        return cls(1, 1)

    def cycles(self, layer: Depthwise, gpu: Gpu) -> float:
        """Counts instructions. Too few warps cannot hide the latency of their loads."""
        batch, height, width, channels = (size.coefficient for size in layer.image.shape)
        down, across = layer.windows
        strips = ceil_div(ceil_div(width, across.stride), self.strip)
        threads = batch * ceil_div(height, down.stride) * strips * channels / self.vector
        loads = min((self.strip - 1) * across.stride + across.span, self.strip * across.size)
        loads += across.size * bool(layer.filter)
        row = loads * (self.vector + 6) + self.strip * across.size * self.vector
        issued = down.size * row + self.strip * (3 * self.vector + 10) + 60
        warps = threads / 32 / (4 * gpu.multiprocessors)  # For each scheduler.
        return 3000 + max(warps * issued, 2 * issued + 400 * down.size)

    def members(self, layer: Depthwise) -> Members:
        down, across = map(_window, layer.windows)
        return {
            "Element": DTYPES[layer.image.dtype].cuda,
            "Down": down,
            "Across": across,
            "kReduction": f"Reduction::k{layer.reduction.title()}",
            "kOutput": len(layer.inputs),
            "kVector": self.vector,
            "kStrip": self.strip,
        }

    def always_takes(self, layer: Depthwise) -> bool:
        sources = [s.view for s in layer.epilogue.sources if s.kind in ("Full", "PerColumn")]
        views = (layer.image, *filter(None, [layer.filter]), *sources, *layer.outputs)
        return self.vector == 1 or (
            layer.image.shape[COLUMN].coefficient % self.vector == 0
            and all(view.is_aligned(COLUMN, self.vector) for view in views)
        )

    def __str__(self) -> str:
        return f"vector={self.vector} strip={self.strip}"


def _window(window: Sliding) -> str:
    return f"Sliding<{', '.join(map(str, astuple(window)))}>"
