"""A GEMM whose rows are cut into groups, each with its own B, by offsets on the device."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from .base import mapped
from .gemm import Gemm
from .sizes import ONE, Size, product
from .trees import Source
from .views import INNER, ROW, View


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    """The inner axis runs over the groups. A and the outputs do not move along it, so each row is
    computed for one group alone, while B and any vector of the epilogue may differ by group.

    A group ends at the largest of `ends` so far, within the rows. The last takes all that are left.

    With `picked`, A's rows are looked up in a table, and `a` only has their sizes and alignment.
    """

    ends: View = field(kw_only=True)  # (1, 1, 1, groups)
    picked: Source | None = field(default=None, kw_only=True)  # Its indices are int32.

    __hash__ = Gemm.__hash__

    @property
    def groups(self) -> Size:
        return self.a.shape[INNER]

    @property
    def batch(self) -> Size:
        return ONE

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """Rows that fall at random leave some groups empty, and pass the mean in the others."""
        (rows, n, k, _), groups = super().extents, self.groups.coefficient
        used = max(round(groups * (1 - (1 - 1 / groups) ** rows)), 1)
        return min(math.ceil(rows / used + math.sqrt(rows / used)), rows), n, k, used

    @property
    def inputs(self) -> tuple[View, ...]:
        picked = self.picked.views if self.picked else ()
        return (self.a, self.b, self.ends, *picked, *self.epilogue.views)

    @property
    def stored_name(self) -> str:
        name = "gather_grouped_matmul" if self.picked else "grouped_matmul"
        return super().stored_name.replace("batch_matmul", name)

    def dimensions(self) -> dict[str, Size]:
        return {"groups": self.groups, **super().dimensions()}

    def by_token(self) -> tuple[list[View], list[View]]:
        return [], []

    def typical_values(self, buffer: int) -> np.ndarray | None:
        random = np.random.default_rng(0)
        table, numbers = self.picked.views if self.picked else (None, None)
        if table and numbers and buffer == numbers.buffer:
            count = product(self.signature.buffers[buffer].shape).coefficient
            return random.integers(max(table.shape[ROW].coefficient, 1), size=count, dtype="int32")
        if buffer != self.ends.buffer or not self.ends.is_whole:
            return None
        groups = self.groups.coefficient
        counts = random.multinomial(self.m.coefficient, [1 / groups] * groups)
        return counts.cumsum().astype(self.ends.dtype)

    def useful_workspace_bytes(self) -> int:
        return 0

    def with_preferred_layout(self) -> tuple[Self, list[int]]:
        return self, []

    def reference(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> None:
        static, rows = self.at(values), self.m.at(values)
        if self.picked and rows:  # The gathered rows become one more buffer.
            gathered = np.ascontiguousarray(self.picked.of(arrays, values), self.a.dtype)
            dense = View.whole(len(arrays), self.a.dtype, (ONE, ONE, static.m, static.k))
            static, arrays = replace(static, a=dense.broadcast(static.a.shape)), [*arrays, gathered]
        ends = np.maximum.accumulate(self.ends.of(arrays, values).ravel()[:-1]).clip(0, rows)
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist(), rows])):
            if start < end:
                static._of_group(group, start, end).reference(arrays, ())

    def _of_group(self, group: int, start: int, end: int) -> Gemm:
        def cut(view: View) -> View:
            return view.slice(INNER, Size(group), ONE).slice(ROW, Size(start), Size(end - start))

        outputs, a, epilogue = mapped((self.outputs, self.a, self.epilogue), View, cut)
        b = self.b.slice(INNER, Size(group), ONE)
        return Gemm(self.signature, outputs, a, b, epilogue, is_paired=self.is_paired)
