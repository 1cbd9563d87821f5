"""A dense layer whose result is the queries, keys and values of an attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .attention import Attention
from .base import Declined, Signature, Workload, mapped
from .gemm import Gemm
from .sizes import ONE, Size
from .views import INNER, OUTER, ROW, View

_PARTS = Size(3)


@dataclass(frozen=True)
class ProjectedAttention(Workload):
    """Its arguments are both parts' inputs, then both parts' outputs. All three share a signature.

    Only the attention reads the projection, so a kernel that does both need not write it.
    """

    projection: Gemm
    attention: Attention

    @classmethod
    def of(cls, gemm: Gemm, attention: Attention) -> Self:
        """The first argument of `attention` is the first result of `gemm`."""
        first, second = gemm.signature, attention.signature
        if first.has_workspace or not {*second.symbols} <= {*first.symbols}:
            raise Declined("the two do not share one signature")
        inputs, extra = gemm.outputs[0].buffer, len(second.buffers) - 2
        symbols = [first.symbols.index(symbol) for symbol in second.symbols]
        numbers = [inputs + extra, *range(inputs, inputs + extra), len(first.buffers) + extra]
        gemm = mapped(
            gemm, View, lambda v: replace(v, buffer=v.buffer + extra * (v.buffer >= inputs))
        )
        attention = mapped(attention, View, lambda v: replace(v, buffer=numbers[v.buffer]))
        attention = mapped(
            attention,
            Size,
            lambda s: replace(s, symbols=tuple(sorted(symbols[n] for n in s.symbols))),
        )
        _, *others, result = attention.signature.buffers
        buffers = (*first.buffers[:inputs], *others, *first.buffers[inputs:], result)
        signature = Signature(buffers, first.symbols)
        parts = replace(gemm, signature=signature), replace(attention, signature=signature)
        joined = cls(signature, attention.outputs, *parts)
        joined._check_heads()
        return joined

    @property
    def by_sequence(self) -> Gemm:
        """The projection, as (sequence, Q or K or V, position, feature)."""
        gemm = self.projection
        batch, heads, length, head = self.attention.query.shape

        def split(view: View) -> View:
            if view == gemm.a:
                return view.reshape((batch, ONE, length, gemm.k))
            if view == gemm.b:
                return view.reshape((ONE, _PARTS, heads * head, gemm.k))
            return view.reshape((batch, length, _PARTS, heads * head)).permute((0, 2, 1, 3))

        return mapped(gemm, View, split)

    @property
    def inputs(self) -> tuple[View, ...]:
        return (*self.projection.inputs, *self.attention.inputs[3:])

    @property
    def operands(self) -> tuple[View, ...]:
        return (*self.by_sequence.operands, *self.attention.operands)

    @property
    def scalar(self) -> float:
        return self.projection.scalar

    @property
    def work(self) -> Size:
        return self.projection.work

    @property
    def flops(self) -> int:
        return self.projection.flops + self.attention.flops

    @property
    def label(self) -> str:
        return f"{self.projection.label}_{self.attention.label}"

    def dimensions(self) -> dict[str, Size]:
        sizes = (self.attention.query.shape[axis] for axis in (OUTER, INNER, ROW))
        return dict(
            zip(("batch", "heads", "queries", "k"), (*sizes, self.projection.k), strict=True)
        )

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        self.by_sequence.reference(arrays, values)
        return self.attention.compute(arrays, values)

    def _check_heads(self) -> None:
        batch, heads, length, head = self.attention.query.shape
        (result, *others) = self.by_sequence.outputs
        parts = [
            result.slice(INNER, Size(part), ONE)
            .reshape((batch, length, heads, head))
            .permute((0, 2, 1, 3))
            for part in range(3)
        ]
        if others or parts != list(self.attention.inputs[:3]):
            raise Declined("the attention does not read the projection as Q, K and V in order")
