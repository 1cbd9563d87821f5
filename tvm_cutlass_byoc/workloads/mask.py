"""What a mask is: the one value that masks, and all that attention adds to its scores.

A distance is a key's position less a query's.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass

import numpy as np

from .sizes import ZERO
from .views import COLUMN, ROW, View

# A score at or below this has no weight beside an ordinary one. It is the first BERT's -10000, as
# bfloat16 rounds it. Later models use the lowest value of a dtype, or -inf.
MASKED = -9984.0
# No hidden state is this low, so such a value is a mask's, though it is beyond float16's range.
MASK_FILL = -1e9
# Added in fp32, this swallows any score, so it does what replacing the score by a constant does.
SWALLOWING = -1e29
# No score is this large, since fp32 would hold no fraction of it.
BEYOND_SCORES = -(2.0**24)
CORNERS = ("TopLeft", "BottomRight")


def outweighs_scores(fill: float, dtype: str) -> bool:
    """Whether a key under this mask has no weight beside one with none, whatever their scores."""
    return fill <= (float(np.finfo(dtype).min) if dtype == "float16" else BEYOND_SCORES)


def is_mask(array: np.ndarray) -> bool:
    """Whether an array holds values that mask, and nothing else but zeros."""
    hidden = array <= MASKED
    return bool(hidden.any() and (hidden | (array == 0)).all())


@dataclass(frozen=True)
class Window:
    """A query sees the distances from `-before` to `after`. None is a side with no end."""

    before: int | None = None
    after: int | None = None

    def holds(self, distances: np.ndarray) -> np.ndarray:
        before, after = (np.inf if side is None else side for side in astuple(self))
        return (-before <= distances) & (distances <= after)


@dataclass(frozen=True)
class Lookup:
    """Adds `table[batch, head, query or key, columns[distance]]` to each score.

    The middle of `columns` is the distance zero. They rise or fall throughout, by at most one at
    each step. Without them, the table's own middle is that distance.
    """

    table: View
    columns: View | None = None
    by_key: bool = False

    @property
    def views(self) -> tuple[View, ...]:
        return (self.table, self.columns) if self.columns else (self.table,)

    @property
    def has_rows(self) -> bool:
        return self.table.strides[ROW] != ZERO

    def term(self, read: Callable[[View], np.ndarray], distances: np.ndarray) -> np.ndarray:
        table = read(self.table)
        width = table.shape[COLUMN]
        columns = read(self.columns).ravel().astype(int) if self.columns else np.arange(width)
        columns = columns.clip(0, width - 1)
        queries, keys = map(np.arange, distances.shape)
        rows = keys if self.by_key else queries[:, None]
        return table[:, :, rows, columns[distances + columns.size // 2]]


@dataclass(frozen=True)
class Mask:
    """A score gains `bias` within the window, `outside` beyond it, and every lookup."""

    causal: str | None = None  # The corner that the diagonal starts from.
    bias: View | None = None  # (batch, head, query, key)
    window: Window = Window()
    # If its own key is masked by the bias, a query has every key outside its window.
    hides_queries: bool = False
    # A masking value for each key, or -inf. It counts only for a query that sees nothing else.
    outside: View | None = None
    lookups: tuple[Lookup, ...] = ()

    @property
    def views(self) -> tuple[View, ...]:
        tables = (view for lookup in self.lookups for view in lookup.views)
        return tuple(view for view in (self.bias, self.outside, *tables) if view)

    @property
    def bias_kind(self) -> str:
        """Its enumerator in kernels/attention/mask.cuh."""
        if self.bias is None:
            return "None"
        return "PerKey" if self.bias.strides[ROW] == ZERO else "Full"

    @property
    def labels(self) -> list[str]:
        bias = {"None": [], "PerKey": ["mask"], "Full": ["bias"]}[self.bias_kind]
        parts = {"causal": self.causal, "window": self.window != Window(), "relative": self.lookups}
        return bias + [label for label, part in parts.items() if part]

    @property
    def stored_variant(self) -> object:
        if self.window == Window() and not self.hides_queries:
            return self.causal
        return [self.causal, *astuple(self.window), self.hides_queries]

    @property
    def is_triangular(self) -> bool:
        return self.window.before is None and (bool(self.causal) or self.window.after == 0)

    def sight(self, keys: int) -> tuple[int, int]:
        """How many keys a query may see before its own, and after it."""
        before, after = (keys if n is None else min(n, keys) for n in astuple(self.window))
        return before, 0 if self.causal else after

    def terms(self, read: Callable[[View], np.ndarray], queries: int, keys: int) -> np.ndarray:
        """All that is added to the scores. `read` gives the values of a view."""
        distances = np.arange(keys) - np.arange(queries)[:, None]
        total = read(self.bias)[..., :queries, :keys] if self.bias else np.zeros(())
        inside = self.window.holds(distances)
        if self.hides_queries:
            inside = inside & (total.swapaxes(ROW, COLUMN) > MASKED / 2)
        outside = read(self.outside)[..., :queries, :keys] if self.outside else -np.inf
        total = np.where(inside, total, outside)
        total = total + sum(lookup.term(read, distances) for lookup in self.lookups)
        # Relax puts BottomRight's diagonal on the right even where the queries outnumber the keys.
        diagonal = {None: keys, "TopLeft": 0, "BottomRight": abs(keys - queries)}[self.causal]
        return np.where(distances <= diagonal, total, -np.inf)
