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
# A cluster cannot span two GPCs, so those of four or eight blocks leave one in eleven idle.
_FILLED_BY_LARGE_CLUSTERS = 10 / 11
# A cluster waits for its slowest block, which shows where weights or scales stream from memory.
_COUPLED = 1.15
MOMENTS_RUN = 6  # As kRunLength in kernels/gemm/scheduler.cuh.
_LIGHT_OPS = ("bias", "residual", "relu", "astype", "add", "subtract", "multiply")
# Times are in cycles, and bandwidths in bytes a cycle.
FITTED = {
    "sm_bandwidth": 232,
    "l2_bandwidth": 6420,
    "dram_bandwidth": 1330,
    "load_latency": 1730,
    "shortest_step": 233,
    "step": 3.19,
    "multicast_step": 39.1,
    "ragged": 0.0191,  # Where a cluster reaches past the edge by whole tiles.
    "launch": 2020,
    "start": 580,  # Hidden where the previous kernel leaves room.
    "cluster_start": 1480,
    "crowding": 0.124,  # Where blocks may pair up, and leave other multiprocessors idle.
    "no_overlap": 1340,  # Lost where a block leaves no room for the next kernel's.
    "fills": 227,  # Where blocks take most multiprocessors, so that the next kernel starts late.
    "fills_paired": 928,  # The delay is this where blocks leave half of a multiprocessor.
    "exchange": 209,
    "exchange_value": 0.461,
    "epilogue": 0.0655,  # For each value of a tile.
    "activation": 0.0339,
    "lone": 2.2,  # How much longer an epilogue takes one warpgroup than two.
    "unhidden": 0.233,  # The share of an overlapped epilogue that still shows.
    "moments_row": 3.36,  # Where the main loop finds them.
    "moments_step": 367,
    "moments_of_bytes": 1.71,  # A step of fp8 has twice the values to sum.
    "runs": 1.02,  # Blocks that walk runs of tiles share less of A in L2.
    "moments_launch": 1890,  # Where a kernel of their own does.
    "moments_bandwidth": 966,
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
    starts_early = 2 * blocks <= multiprocessors * t.blocks_per_sm

    filled = (t.tile_m + t.tile_n) * ROW_BYTES
    through_l2 = (np.minimum(t.tile_m, m) / t.cluster_n + t.tile_n / t.cluster_m) * ROW_BYTES
    # A wgmma waits for shared memory where its tile is under 64 wide.
    products = t.tile_m / 16 * np.maximum(t.tile_n / 2, 16 + t.tile_n / 4)
    in_runs = t.fuses_moments * (t.swizzle_size == 1)
    summing = np.where(in_runs * (batch == 1), _share_of_runs(t, waves, across), t.fuses_moments)
    summing *= c.moments_of_bytes if DTYPES[gemm.a.dtype].bytes == 1 else 1
    step = longest(
        products + c.step + summing * t.tile_m * c.moments_row,
        (c.shortest_step + summing * t.atoms * c.moments_step) / together,
        filled / c.sm_bandwidth,
        through_l2 * blocks / waves / c.l2_bandwidth,
        c.load_latency / (t.stages - 1) / together,
    )
    step += (cluster > t.split_k) * c.multicast_step
    step *= np.where(isinstance(gemm, GroupedGemm | BlockScaledGemm) * (cluster > 1), _COUPLED, 1)
    past_the_edge = ceil_div(m, t.tile_m) % t.cluster_m + ceil_div(n, t.tile_n) % t.cluster_n
    step *= 1 + c.ragged * (past_the_edge > 0)
    step *= np.where(in_runs * (waves > 1), c.runs, 1)

    values = t.tile_m * t.tile_n / t.split_k
    is_heavy = has_activation(gemm)
    epilogue = values * (c.epilogue + c.activation * is_heavy) * np.where(t.shares_tiles, 1, c.lone)
    overlapped = np.maximum(c.unhidden * epilogue, (epilogue - steps * step) / 2)
    shown = np.where(t.takes_turns | (together > 1), overlapped, epilogue)
    busy = waves * steps * step + epilogue + (waves - 1) * shown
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
