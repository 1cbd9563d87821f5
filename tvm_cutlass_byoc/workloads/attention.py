"""softmax(scale * Q K^T + bias) V."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .base import Workload
from .dtypes import rounded
from .mask import BEYOND_SCORES, Mask
from .sizes import Size, product
from .trees import Tree
from .views import COLUMN, INNER, ROW, View

# The widest head whose tiles fit the 99 KiB of shared memory of the smallest supported GPU.
MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class Attention(Workload):
    """Views are (batch, head, position, feature). A query that sees no key gives zeros."""

    query: View
    key: View  # Groups of query heads may share one head of the keys and values.
    value: View
    mask: Mask
    scale: float
    # The one sequence may be several, each of which attends to itself alone. These are then where
    # each one's queries and keys start, and where the last one's end.
    starts: tuple[View, ...] = ()
    # The epilogue reads only scalars. Its anchor is the result, rounded to the queries' type.
    epilogue: Tree | None = None

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.query, self.key, self.value, *self.mask.views, *self.starts, *self._scalars)

    @property
    def _scalars(self) -> list[View]:
        return list(self.epilogue.views if self.epilogue else ())

    @property
    def can_be_timed(self) -> bool:
        return not self.starts

    @property
    def head_sizes(self) -> tuple[int, int]:
        """The head size of the queries and keys, and that of the values."""
        return self.query.shape[COLUMN].coefficient, self.value.shape[COLUMN].coefficient

    @property
    def work(self) -> Size:
        """The queries decide how many waves a tile makes, which matters more than the keys."""
        queries = product(self.query.shape)
        return queries if queries.symbols else queries * self.key.shape[ROW]

    @property
    def length(self) -> Size:
        return self.query.shape[ROW]

    @property
    def flops(self) -> int:
        depth = sum(self.head_sizes)
        keys = self.key.shape[ROW].coefficient
        # The ends of the sequence cut a triangle off each side.
        seen = sum(side - side**2 / (2 * max(keys, 1)) for side in self.mask.sight(keys))
        return round(2 * product(self.query.shape[:COLUMN]).coefficient * seen * depth)

    @property
    def scalar(self) -> float:
        return self.scale

    @property
    def stored_name(self) -> str:
        return "_".join(["attention", *["var_len"] * bool(self.starts), *self.mask.labels])

    @property
    def stored_variant(self) -> object:
        return self.mask.stored_variant

    @property
    def fused_ops(self) -> list[str]:
        return ["matmul", "softmax", "matmul", *(self.epilogue.ops if self.epilogue else ())]

    def by_token(self) -> tuple[list[View], list[View]]:
        tables = [lookup.table for lookup in self.mask.lookups if lookup.has_rows]
        shared = [view for view in (*self.mask.views, *self._scalars) if view not in tables]
        return [self.query, self.key, self.value, *tables, *self.outputs], shared

    def dimensions(self) -> dict[str, Size]:
        batch, heads, queries, head = self.query.shape
        keys = self.key.shape[ROW]
        return {"batch": batch, "heads": heads, "queries": queries, "keys": keys, "head": head}

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        attended = self._attend_all(arrays, values)
        if self.epilogue is None:
            return [attended]
        return self.epilogue.evaluate([rounded(attended, self.query.dtype)], arrays, values)

    def _attend_all(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        @functools.cache
        def read(view: View) -> np.ndarray:
            return view.of(arrays, values).astype(np.float64)

        if self.starts:
            return self._attend_each(read)
        if self.signature.packing is None:
            return self._attend(read, *map(read, self.inputs[:3]))
        batch, heads, length, width = read(self.outputs[0]).shape
        packed = {view: np.concatenate(read(view), axis=1)[None] for view in self.by_token()[0]}

        def read_sequence(number: int, rows: slice, view: View) -> np.ndarray:
            if view in packed:
                return packed[view][:, :, rows]
            return read(view)[None, number % len(read(view))]

        output = np.full((1, heads, batch * length, width), np.nan)
        starts = arrays[self.signature.packing][1 : batch + 2]
        for number, ends in enumerate(itertools.pairwise(starts)):
            rows = slice(*ends)
            read_own = functools.partial(read_sequence, number, rows)
            output[:, :, rows] = self._attend(read_own, *map(read_own, self.inputs[:3]))
        return np.concatenate(np.split(output, range(length, batch * length, length), ROW))

    def _attend_each(self, read: Callable[[View], np.ndarray]) -> np.ndarray:
        output = np.full_like(read(self.outputs[0]), np.nan)
        ends = (itertools.pairwise(read(view).ravel().astype(int)) for view in self.starts)
        for queries, keys in zip(*(itertools.starmap(slice, each) for each in ends), strict=True):
            key, value = (read(view)[:, :, keys] for view in (self.key, self.value))
            output[:, :, queries] = self._attend(read, read(self.query)[:, :, queries], key, value)
        return output

    def _attend(
        self,
        read: Callable[[View], np.ndarray],
        query: np.ndarray,
        key: np.ndarray,
        value: np.ndarray,
    ) -> np.ndarray:
        group = query.shape[INNER] // max(key.shape[INNER], 1)
        key, value = (np.repeat(shared, group, axis=INNER) for shared in (key, value))
        terms = self.mask.terms(read, query.shape[ROW], key.shape[ROW])
        scores = self.scale * query @ key.swapaxes(ROW, COLUMN) + terms
        # Kernels add in fp32, where a low mask rounds a score away.
        with np.errstate(over="ignore"):
            scores = np.where(terms <= BEYOND_SCORES, scores.astype(np.float32), scores)
        scores = np.where(np.isneginf(terms), terms, scores)
        top = scores.max(axis=COLUMN, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(np.isneginf(top), 0, top))
        total = weights.sum(axis=COLUMN, keepdims=True)
        return weights @ value / np.where(total == 0, 1, total)
