"""Token inputs with no padding. The graph's first node, in native/copy.cuh, adds it."""

from typing import NamedTuple

import numpy as np


class PackedInputs(NamedTuple):
    """Each input is a block of int32: its padding, the bounds of its rows in it, and its values."""

    shape: tuple[int, int]  # With the padding.
    blocks: np.ndarray

    def padded(self) -> list[np.ndarray]:
        height, width = self.shape
        bounds = self.blocks[0, 1 : height + 2, None]
        places = bounds[:-1] + np.arange(width)
        return list(self.blocks.take(np.where(places < bounds[1:], places, 0), axis=1))
