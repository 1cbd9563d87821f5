"""The cycles that the mma.sync GEMM should take on a given card, for many configs at once."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ...gpus import Gpu
from ...workloads import Gemm
from ...workloads.dtypes import DTYPES
from ..config import ceil_div, longest
from .hopper_cost import MOMENTS_RUN, has_activation

DRAM_SHARE = 0.78  # A kernel reaches this share of a card's bandwidth.
_BANK_BYTES = 128  # What shared memory moves in a cycle, on every card.
# The kernel's own constants are in cycles, or in shares of what the card could do.
FITTED = {
    "tensor_share": 0.928,
    "lone_share": 0.951,  # Where each scheduler has one warp, and none to hide its stalls.
    "bank_share": 1.11,
    "sm_bandwidth": 152,  # Bytes a cycle from L2.
    "load_latency": 1020,
    "slice": 14.6,  # The least that 32 bytes of depth take a warp.
    "step": 12.4,
    "launch": 2960,
    "tile": 2220,
    "epilogue": 1.3,  # For each value of a warp's tile.
    "activation": 0.0269,
    "moments": 4.45,  # For each value of A that a thread sums.
    "crowding": 0.26,  # How much each further warp of a scheduler slows those three.
    "unhidden": 0.918,  # The share of them that shows where another block runs beside them.
    "exchange": 2030,
    "exchange_value": 0.0429,
}


class Tilings(NamedTuple):
    """The fields of some configs, with an array for each."""

    tile_m: Any
    tile_n: Any
    warp_m: Any
    warp_n: Any
    warps: Any
    row_bytes: Any
    stages: Any
    split_k: Any
    swizzle_size: Any
    blocks_per_sm: Any
    shared_bytes: Any


def cycles(t: Tilings, fitted: Mapping[str, float], gemm: Gemm, gpu: Gpu) -> np.ndarray:
    c, size = SimpleNamespace(**fitted), DTYPES[gemm.a.dtype].bytes
    m, n, k, batch = gemm.extents
    across = ceil_div(n, t.tile_n)
    blocks = batch * 1.0 * ceil_div(m, t.tile_m) * across * t.split_k
    waves = ceil_div(blocks, gpu.multiprocessors)
    together = np.minimum(waves, np.minimum(t.blocks_per_sm, gpu.resident(t.shared_bytes)))
    steps = ceil_div(k * size, t.row_bytes * t.split_k)
    run = np.where((t.swizzle_size == 1) * (batch == 1), ceil_div(waves, together), 1)
    run = np.minimum(run, MOMENTS_RUN)

    # Tensor cores take as long over 32 bytes of depth whether those hold 8-bit or 16-bit values.
    products = t.tile_m * t.tile_n * t.row_bytes / 2 / (gpu.card.rate * c.tensor_share)
    banks = (t.warps * (t.warp_m + t.warp_n) + t.tile_m + t.tile_n) * t.row_bytes / _BANK_BYTES
    loads = (np.minimum(t.tile_m, m) + t.tile_n) * t.row_bytes / c.sm_bandwidth
    scalar = t.warp_m * t.warp_n * (c.epilogue + c.activation * has_activation(gemm))
    if gemm.moments:  # A run may reach into the next row of tiles.
        share = np.minimum(1 / run + (run > 1) / across, 1)
        scalar = scalar + share * c.moments * steps * t.tile_m * t.row_bytes / size / (32 * t.warps)

    def side_by_side(blocks: Any) -> Any:
        """The cycles in which one multiprocessor does this many tiles at once."""
        warps = t.warps * blocks / 4  # For each scheduler.
        step = c.step + longest(
            blocks * products / np.where(warps > 1, 1, c.lone_share * np.maximum(warps, 0.25)),
            blocks * banks / c.bank_share,
            blocks * loads,
            c.load_latency / (t.stages - 1),
            c.slice * t.row_bytes / 32,
        )
        rest = c.tile + scalar * (1 + c.crowding * np.maximum(warps - 1, 0))
        return (blocks > 0) * (steps * step + rest * np.where(blocks > 1, c.unhidden, 1))

    busy = waves // together * side_by_side(together) + side_by_side(waves % together)
    busy += (t.split_k > 1) * (c.exchange + c.exchange_value * t.tile_m * t.tile_n * t.split_k)
    traffic = _dram_bytes(t, gemm, gpu, np.minimum(blocks, gpu.multiprocessors * together), run)
    return c.launch + longest(busy, traffic / (gpu.card.bandwidth * DRAM_SHARE))


def _dram_bytes(t: Tilings, gemm: Gemm, gpu: Gpu, resident: Any, run: Any) -> Any:
    """B comes from memory. So does all that the `resident` blocks read, unless L2 still has it."""
    m, n, k, batch = gemm.extents
    row, l2 = k * DTYPES[gemm.a.dtype].bytes, gpu.card.l2_mib * 2**20
    down, across = ceil_div(m, t.tile_m), ceil_div(n, t.tile_n)
    group = np.minimum(t.swizzle_size, down)
    rows = np.clip(resident * np.minimum(run / across, 1), group, down) * t.tile_m
    columns = np.minimum(resident / group, across) * t.tile_n
    rounds = np.maximum(batch * down * across / resident, 1)
    activations = m * (row + n * DTYPES[gemm.outputs[0].dtype].bytes)
    once = batch * (n * row + activations * (activations > l2))
    return np.where((rows + n) * row <= l2, once, np.maximum(once, rounds * (rows + columns) * row))
