"""The cycles that Hopper's GEMM should take, for hundreds of configs at once."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ...gpus import Gpu
from ...workloads import BlockScaledGemm, Gemm, GroupedGemm
from ...workloads.dtypes import DTYPES
from ..config import ceil_div, longest
from ..convolution.configs import tma_depth

ROW_BYTES = 128  # The depth of a pipeline stage.
SWIZZLE_SIZE = 8
_HELD_IN_L2 = 8 << 20  # Bytes of B that a stream of A does not push out.
# A cluster cannot span two GPCs, so those of four or eight blocks leave one in eleven idle.
_FILLED_BY_LARGE_CLUSTERS = 10 / 11
# A cluster waits for its slowest block, which shows where weights or scales stream from memory.
_COUPLED = 1.15
MOMENTS_RUN = 6  # As kRunLength in kernels/gemm/scheduler.cuh.
_LIGHT_OPS = ("bias", "residual", "relu", "astype", "add", "subtract", "multiply")
_MOST_CACHED_OPS = 16  # A longer tree, unrolled over a tile, outgrows the instruction cache.
_QUICK_OPS = ("gelu", "gelu_tanh", "silu", "sigmoid")
# Times are in cycles, and bandwidths in bytes a cycle.
FITTED = {
    "sm_bandwidth": 228,
    "l2_bandwidth": 5580,
    "dram_bandwidth": 954,
    "load_latency": 1550,
    "shared_memory": 0.481,  # The share of its traffic's cycles that a step takes at least.
    "merged": 0.769,  # The share of an operand's loads that is left.
    "merged_in_tall_bands": 0.58,
    "tall": 1.05,  # Where two warpgroups share a tile, and each reads B for two atoms.
    "row_major": 0.989,  # Where B stays in L2, this order reads A from DRAM once.
    "shortest_step": 211,
    "step": 3.22,
    "multicast_a": 30.4,  # For each step.
    "multicast_b": 52.1,
    "ragged": 0.0178,  # Where a cluster reaches past the edge by whole tiles.
    "launch": 2400,
    "start": 298,  # Hidden where the previous kernel leaves room.
    "cluster_start": 708,
    "crowding": 0.153,  # Where blocks may pair up, and leave other multiprocessors idle.
    "no_overlap": 1120,  # Lost where a block leaves no room for the next kernel's.
    "fills": 171,  # Where blocks take most multiprocessors, so that the next kernel starts late.
    "fills_paired": 1310,  # The delay is this where blocks leave half of a multiprocessor.
    "tile": 188,
    "exchange": 254,
    "exchange_value": 0.359,
    "epilogue": 0.132,  # For each value of a tile.
    "activation": 0.0285,
    "source": 0.0352,  # Such as a residual.
    "of_bytes": 1.07,  # An epilogue in fp8 also scales and converts.
    "lone": 1.57,  # How much longer an epilogue takes one warpgroup than two.
    "unhidden": 0.198,  # The share of an overlapped epilogue that still shows.
    "moments_row": 2.16,  # Where the main loop finds them.
    "moments_step": 526,
    "moments_of_bytes": 1.54,  # A step of fp8 has twice the values to sum.
    "moments_in_turns": 1.24,  # In ping-pong, the other warpgroup's products hide none of it.
    "runs": 1.1,  # Blocks that walk runs of tiles share less of A in L2.
    "moments_launch": 1690,  # Where a kernel of their own does.
    "moments_bandwidth": 668,
}


class Tilings(NamedTuple):
    """The fields of some configs, with an array for each."""

    tile_m: Any
    tile_n: Any
    cluster_m: Any
    cluster_n: Any
    split_k: Any
    blocks_per_sm: Any
    stages: Any
    atoms: Any
    swizzle_size: Any
    fuses_moments: Any
    shares_tiles: Any
    takes_turns: Any


def cycles(t: Tilings, fitted: Mapping[str, float], gemm: Gemm, gpu: Gpu) -> np.ndarray:
    c, k_bytes = SimpleNamespace(**fitted), tma_depth(gemm, ROW_BYTES) or 1
    m, n, _, batch = gemm.extents
    cluster = t.cluster_m * t.cluster_n * t.split_k
    across = ceil_div(n, t.tile_n * t.cluster_n)
    blocks = batch * _tiles_down(t, gemm) * across * cluster
    filled_share = np.where(cluster > 2, _FILLED_BY_LARGE_CLUSTERS, 1)
    multiprocessors = np.round(gpu.multiprocessors * filled_share)
    waves = ceil_div(blocks, multiprocessors)
    together = np.minimum(waves, t.blocks_per_sm)
    steps = ceil_div(k_bytes, ROW_BYTES * t.split_k)
    starts_early = 2 * blocks <= multiprocessors * t.blocks_per_sm  # As in hopper.cuh's launch.

    filled = (t.tile_m + t.tile_n) * ROW_BYTES
    # Neighbours in the raster share a tile of one operand, and L2 merges some of their loads.
    merged = np.where(t.swizzle_size > SWIZZLE_SIZE, c.merged_in_tall_bands, c.merged)
    shares_a = (t.swizzle_size == 1) * (across > 1)
    of_a = np.where(t.cluster_n > 1, 1 / t.cluster_n, np.where(shares_a, merged, 1))
    of_b = np.where(t.cluster_m > 1, 1 / t.cluster_m, np.where(shares_a, 1, merged))
    through_l2 = (np.minimum(t.tile_m, m) * of_a + t.tile_n * of_b) * ROW_BYTES
    # A wgmma waits for shared memory where its tile is under 64 wide.
    products = t.tile_m / 16 * np.maximum(t.tile_n / 2, 16 + t.tile_n / 4)
    in_runs = t.fuses_moments * (t.swizzle_size == 1)
    summing = np.where(in_runs * (batch == 1), _share_of_runs(t, waves, across), t.fuses_moments)
    has_bytes = DTYPES[gemm.a.dtype].bytes == 1
    summing *= (c.moments_of_bytes if has_bytes else 1) * np.where(
        t.takes_turns, c.moments_in_turns, 1
    )
    step = longest(
        products + c.step + summing * t.tile_m * c.moments_row,
        (c.shortest_step + summing * t.atoms * c.moments_step) / together,
        filled / c.sm_bandwidth,
        (t.tile_m / 16 * (16 + t.tile_n / 4) + filled / ROW_BYTES) * c.shared_memory,
        through_l2 * blocks / waves / c.l2_bandwidth,
        c.load_latency / (t.stages - 1) / together,
    )
    step += np.where(t.cluster_m > 1, c.multicast_b, (t.cluster_n > 1) * c.multicast_a)
    step *= np.where(isinstance(gemm, GroupedGemm | BlockScaledGemm) * (cluster > 1), _COUPLED, 1)
    step *= np.where(t.shares_tiles * (t.atoms > 1), c.tall, 1)
    past_the_edge = ceil_div(m, t.tile_m) % t.cluster_m + ceil_div(n, t.tile_n) % t.cluster_n
    step *= 1 + c.ragged * (past_the_edge > 0)
    step *= np.where(in_runs * (waves > 1), c.runs, 1)
    holds_b = (waves > 2) * (batch * n * k_bytes <= _HELD_IN_L2)
    step *= np.where((t.swizzle_size == 1) * holds_b, c.row_major, 1)

    values = t.tile_m * t.tile_n / t.split_k
    reads_matrix = any(source.kind == "Full" for source in gemm.epilogue.sources)
    each = c.epilogue + c.activation * has_activation(gemm) + c.source * reads_matrix
    epilogue = values * each * np.where(t.shares_tiles, 1, c.lone)
    epilogue *= c.of_bytes if has_bytes else 1
    overlapped = np.maximum(c.unhidden * epilogue, (epilogue - steps * step) / 2)
    # Warpgroups at different places in a long tree evict each other's instructions.
    is_cached = sum(op != "astype" for op in gemm.epilogue.ops) <= _MOST_CACHED_OPS
    shown = np.where((t.takes_turns | (together > 1)) * is_cached, overlapped, epilogue)
    busy = waves * (steps * step + c.tile) + epilogue + (waves - 1) * shown
    busy += (t.split_k > 1) * waves * (c.exchange + c.exchange_value * values * (t.split_k - 1))
    busy += (t.split_k > 1) * (ceil_div(waves, together) - 1) * c.start
    busy *= 1 + c.crowding * (t.blocks_per_sm > 1)

    busy += c.no_overlap * (t.blocks_per_sm == 1)
    filling = np.clip(6 * blocks / multiprocessors - 3, 0, 1)  # From a half to two thirds.
    busy += filling * np.where(t.blocks_per_sm == 1, c.fills, c.fills_paired)
    if gemm.moments:
        busy += (1 - t.fuses_moments) * (
            c.moments_launch + batch * m * k_bytes / c.moments_bandwidth
        )
    weights = batch * n * k_bytes / c.dram_bandwidth
    late = c.launch + (c.start + (cluster > 1) * c.cluster_start) + longest(busy, weights)
    return np.where(starts_early, longest(c.launch + busy, weights), late)


def has_short_tree(gemm: Gemm) -> bool:
    """Whether each op of the epilogue takes only a few instructions."""
    return all(op in (*_LIGHT_OPS, *_QUICK_OPS) for op in gemm.epilogue.ops)


def has_activation(gemm: Gemm) -> bool:
    return any(op not in _LIGHT_OPS for op in gemm.epilogue.ops)


def _tiles_down(t: Tilings, gemm: Gemm) -> Any:
    """The rows of clusters in one matrix. Groups end anywhere, and so waste half of one each."""
    (m, _, _, batch), height = gemm.extents, t.tile_m * t.cluster_m
    if not isinstance(gemm, GroupedGemm):
        return ceil_div(m, height) * 1.0
    return np.maximum(gemm.m.coefficient / batch / height + 0.5, 1)


def _share_of_runs(t: Tilings, waves: Any, across: Any) -> Any:
    """The share of a block's tiles whose main loop sums their rows, where it takes them in runs."""
    tiles, turns = ceil_div(waves, t.blocks_per_sm), 1 + t.takes_turns
    run = np.minimum(tiles, MOMENTS_RUN * turns)
    # The slowest block counts, and some block's run then reaches into further rows.
    rows = ceil_div(run, across) + (across % run > 0) * (run % across > 0)
    return np.minimum(ceil_div(tiles, run) * rows * turns / tiles, 1)
