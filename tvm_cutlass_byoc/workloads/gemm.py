"""A batch of matrix products, each followed by an elementwise tree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..gpus import GPUS
from .base import Workload
from .dtypes import BYTES, DTYPES, FLOAT8, as_factor
from .sizes import ONE, ZERO, Size
from .trees import Tree, split_by_row
from .views import COLUMN, INNER, OUTER, ROW, View

# The pairs of operand types that multiply, and what each sums in.
ACCUMULATORS = {
    ("float16", "float16"): "float32",
    ("bfloat16", "bfloat16"): "float32",
    ("float32", "float32"): "float32",
    ("float64", "float64"): "float64",
    **{(a, b): "int32" for a in BYTES for b in BYTES},
    **{(a, b): "float32" for a in FLOAT8 for b in FLOAT8},
}

PAIRED_RUN = 8  # As kPairedRun in kernels/gemm/problem.cuh.
# Splitting K across blocks pays when few tiles each have a long way to go.
_DEEP_K, _NARROW_OUTPUT = 2048, 64 * 64 * 64
# Room for the partial sums of two 64x64 tiles on each multiprocessor of an H100.
_WORKSPACE_ELEMENTS = 2 * GPUS[90].multiprocessors * 64 * 64


@dataclass(frozen=True)
class Moments:
    """The moments of each row of A. The epilogue may read them, so they are written before it."""

    scale: View  # 1 / sqrt(variance + epsilon), or 0 for a constant row.
    mean: View | None
    epsilon: float
    subtracts_mean: bool = True  # Otherwise the variance is about zero, as for an RMSNorm.

    @property
    def views(self) -> tuple[View, ...]:
        return (self.scale, self.mean) if self.mean else (self.scale,)

    def write(self, rows: np.ndarray, arrays: Sequence[np.ndarray], values: Sequence[int]) -> None:
        mean = rows.mean(COLUMN, keepdims=True) * self.subtracts_mean
        variance = np.square(rows - mean).mean(COLUMN, keepdims=True)
        scale = np.where(variance == 0, 0, (variance + self.epsilon) ** -0.5)
        for view, moment in zip(self.views, (scale, mean), strict=False):
            view.of(arrays, values)[..., :1] = moment


@dataclass(frozen=True)
class Gemm(Workload):
    a: View  # (outer, inner, m, k)
    b: View  # (outer, inner, n, k)
    epilogue: Tree
    moments: Moments | None = None
    # B holds two matrices whose rows take turns in runs of PAIRED_RUN. The tree has two anchors.
    is_paired: bool = False

    def __hash__(self) -> int:
        """Shallow, since the cost model looks a GEMM up once for each of hundreds of configs."""
        return hash((self.m.coefficient, self.n.coefficient, self.k.coefficient))

    @property
    def batch(self) -> Size:
        return self.a.shape[OUTER] * self.a.shape[INNER]

    @property
    def m(self) -> Size:
        return self.a.shape[ROW]

    @property
    def n(self) -> Size:
        return self.b.shape[ROW]

    @property
    def k(self) -> Size:
        return self.a.shape[COLUMN]

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """M, N, K and the batch of a static GEMM, for a cost model. Each is at least 1."""
        m, n, k, batch = (max(size.coefficient, 1) for size in (self.m, self.n, self.k, self.batch))
        return m, n, k, batch

    @property
    def is_never_shallow(self) -> bool:
        """Whether K is at least 1 in every call."""
        return self.k.at([symbol.low for symbol in self.signature.symbols]) > 0

    @property
    def accumulator(self) -> str:
        return ACCUMULATORS[self.a.dtype, self.b.dtype]

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.a, self.b, *self.epilogue.views)

    @property
    def operands(self) -> tuple[View, ...]:
        unread = (v for v in self.moments.views if v not in self.inputs) if self.moments else ()
        return (*self.inputs, *self.outputs, *unread)

    @property
    def written(self) -> tuple[View, ...]:
        return (*self.outputs, *(self.moments.views if self.moments else ()))

    @property
    def scalar(self) -> float:
        return self.moments.epsilon if self.moments else 0.0

    @property
    def trees(self) -> dict[str, Tree]:
        return {"Epilogue": self.epilogue}

    @property
    def fused_ops(self) -> list[str]:
        return [*["matmul"] * (1 + self.is_paired), *self.epilogue.ops]

    @property
    def work(self) -> Size:
        return self.batch * self.m * self.n

    @property
    def flops(self) -> int:
        return 2 * (self.work * self.k).coefficient

    @property
    def stored_name(self) -> str:
        """A dense layer and a batched matmul differ in their strides alone, and share kernels."""
        ops = [op for op in self.epilogue.ops if op != "astype"]
        shown = ops if len(ops) <= 4 else [*ops[:3], "etc"]
        moments = ["moments" if self.moments.subtracts_mean else "rms"] if self.moments else []
        return "_".join(["batch_matmul", *["gated"] * self.is_paired, *moments, *shown])

    @property
    def label(self) -> str:
        is_dense = self.b.strides[OUTER] == self.b.strides[INNER] == ZERO
        return self.stored_name.replace("batch_matmul", "dense") if is_dense else self.stored_name

    def by_token(self) -> tuple[list[View], list[View]]:
        varying, shared = split_by_row(self.epilogue.sources)
        # Each head may have a weight of its own.
        has_weights = self.a.shape[OUTER] == ONE and self.signature.buffers[self.b.buffer].constant
        if self.batch != ONE and not has_weights:
            return [], []
        return [self.a, *varying, *self.written], [self.b, *shared]

    def typical_magnitude(self, buffer: int) -> float:
        return max(self.k.coefficient, 1) ** -0.5 if buffer == self.b.buffer else 1.0

    def with_preferred_layout(self) -> tuple[Self, list[int]]:
        """Tensor cores read a matrix fastest as [N, K], and an 8-bit one in no other way."""
        b, buffers = self.b, list(self.signature.buffers)
        along_n = (ZERO, ZERO, ONE, self.n)
        is_whole = buffers[b.buffer].shape == (self.k, self.n) and b.strides == along_n
        is_read_once = [view.buffer for view in self.inputs].count(b.buffer) == 1
        if not (buffers[b.buffer].constant and is_whole and is_read_once):
            return self, []
        buffers[b.buffer] = replace(buffers[b.buffer], shape=(self.n, self.k))
        along_k = replace(self, b=replace(b, strides=(ZERO, ZERO, self.k, ONE)))
        return along_k.with_signature(buffers=tuple(buffers)), [b.buffer]

    def dimensions(self) -> dict[str, Size]:
        batch = {} if self.batch == ONE else {"batch": self.batch}
        return {**batch, "m": self.m, "n": self.n, "k": self.k}

    def useful_workspace_bytes(self) -> int:
        """For the partial sums of a split K."""
        least = [max(symbol.low, 1) for symbol in self.signature.symbols]
        is_deep = (self.k.symbols or self.k.coefficient >= _DEEP_K) and not self.is_paired
        is_narrow = 0 < self.work.at(least) <= _NARROW_OUTPUT
        return _WORKSPACE_ELEMENTS * DTYPES[self.accumulator].bytes if is_deep and is_narrow else 0

    def read_a(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        return as_factor(self.a.of(arrays, values))

    def read_b(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        return as_factor(self.b.of(arrays, values))

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        a, b = self.read_a(arrays, values), self.read_b(arrays, values)
        if self.moments:
            self.moments.write(a.astype(np.float64), arrays, values)
        anchors = [product := a @ b.swapaxes(ROW, COLUMN)]
        if self.is_paired:
            is_second = np.arange(product.shape[COLUMN]) // PAIRED_RUN % 2 == 1
            anchors = [product[..., ~is_second], product[..., is_second]]
        return self.epilogue.evaluate(anchors, arrays, values)


def contiguous_axis(operand: View) -> int:
    """COLUMN for an operand laid out along K, and ROW for one laid out along M or N."""
    return ROW if operand.strides[ROW] == ONE and operand.strides[COLUMN] != ONE else COLUMN
