"""A dense layer whose result is the queries, keys and values of an attention."""

from .attention import Attention
from .base import mapped
from .fused import Fused
from .gemm import Gemm
from .sizes import ONE, Size
from .views import INNER, OUTER, ROW, Declined, View

_PARTS = Size(3)


class ProjectedAttention(Fused[Gemm, Attention]):
    """Only the attention reads the projection, so a kernel that does both need not write it."""

    kinds = Gemm, Attention

    @property
    def by_sequence(self) -> Gemm:
        """The projection, as (sequence, Q or K or V, position, feature)."""
        gemm = self.producer
        batch, heads, length, head = self.consumer.query.shape

        def split(view: View) -> View:
            if view == gemm.a:
                return view.reshape((batch, ONE, length, gemm.k))
            if view == gemm.b:
                return view.reshape((ONE, _PARTS, heads * head, gemm.k))
            return view.reshape((batch, length, _PARTS, heads * head)).permute((0, 2, 1, 3))

        return mapped(gemm, View, split)

    @property
    def operands(self) -> tuple[View, ...]:
        return (*self.by_sequence.operands, *self.consumer.operands)

    def dimensions(self) -> dict[str, Size]:
        sizes = (self.consumer.query.shape[axis] for axis in (OUTER, INNER, ROW))
        return dict(zip(("batch", "heads", "queries", "k"), (*sizes, self.producer.k), strict=True))

    def check(self) -> None:
        batch, heads, length, head = self.consumer.query.shape
        (result, *others) = self.by_sequence.outputs
        parts = [
            result.slice(INNER, Size(part), ONE)
            .reshape((batch, length, heads, head))
            .permute((0, 2, 1, 3))
            for part in range(3)
        ]
        if others or self.producer.is_paired or parts != list(self.consumer.inputs[:3]):
            raise Declined("the attention does not read the projection as Q, K and V in order")
