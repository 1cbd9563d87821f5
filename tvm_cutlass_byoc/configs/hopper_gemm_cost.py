"""The clocks that Hopper's GEMM should take."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ..gpus import Gpu
from ..workloads import Gemm
from ..workloads.dtypes import DTYPES
from .base import ceil_div, longest
from .convolution import tma_depth

if TYPE_CHECKING:
    from .hopper_gemm import HopperGemm

ROW_BYTES = 128  # The depth of a pipeline stage.
# A cluster cannot span two GPCs, so those of four or eight blocks leave one in eleven idle.
_FILLED_BY_LARGE_CLUSTERS = 10 / 11
_MOMENTS_RUN = 6  # As kMomentsRun in kernels/gemm/hopper.cuh.
_LIGHT_OPS = ("bias", "residual", "relu", "astype", "add", "subtract", "multiply")
# Times are in clocks, and bandwidths in bytes a clock.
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
    "fills_paired": 928,  # The same, for blocks that leave half of one.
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


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k_bytes: int
    batch: int
    is_heavy: bool
    has_moments: bool
    has_bytes: bool

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(gemm: Gemm) -> "Problem":
        m, n, batch = (max(size.coefficient, 1) for size in (gemm.m, gemm.n, gemm.batch))
        is_heavy = any(op not in _LIGHT_OPS for op in gemm.epilogue.ops)
        depth, has_bytes = tma_depth(gemm, ROW_BYTES) or 1, DTYPES[gemm.a.dtype].bytes == 1
        return Problem(m, n, depth, batch, is_heavy, bool(gemm.moments), has_bytes)


def clocks(config: "HopperGemm", p: Problem, gpu: Gpu) -> float:
    c = SimpleNamespace(**config.fitted)
    cluster = config.cluster_m * config.cluster_n * config.split_k
    down = ceil_div(p.m, config.tile_m * config.cluster_m)
    blocks = p.batch * down * ceil_div(p.n, config.tile_n * config.cluster_n) * cluster
    multiprocessors = round(gpu.multiprocessors * (_FILLED_BY_LARGE_CLUSTERS if cluster > 2 else 1))
    waves = ceil_div(blocks, multiprocessors)
    together = min(waves, config.blocks_per_sm)
    steps = ceil_div(p.k_bytes, ROW_BYTES * config.split_k)
    starts_early = 2 * blocks <= multiprocessors * config.blocks_per_sm

    rows = min(config.tile_m, p.m)
    filled = (config.tile_m + config.tile_n) * ROW_BYTES
    through_l2 = (rows / config.cluster_n + config.tile_n / config.cluster_m) * ROW_BYTES
    # A wgmma waits for shared memory where its tile is under 64 wide.
    products = config.tile_m / 16 * max(config.tile_n / 2, 16 + config.tile_n / 4)
    summing = _share_with_moments(config, p, waves) * (c.moments_of_bytes if p.has_bytes else 1)
    step = longest(
        products + c.step + summing * config.tile_m * c.moments_row,
        (c.shortest_step + summing * config.atoms * c.moments_step) / together,
        filled / c.sm_bandwidth,
        through_l2 * blocks / waves / c.l2_bandwidth,
        c.load_latency / (config.stages - 1) / together,
    )
    step += (cluster > config.split_k) * c.multicast_step
    is_ragged = ceil_div(p.m, config.tile_m) % config.cluster_m or (
        ceil_div(p.n, config.tile_n) % config.cluster_n
    )
    step *= 1 + c.ragged * bool(is_ragged)
    if config.fuses_moments and config.swizzle_size == 1 and waves > 1:
        step *= c.runs
    main_loop = waves * steps * step

    values = config.tile_m * config.tile_n / config.split_k
    epilogue = values * (c.epilogue + c.activation * p.is_heavy)
    epilogue *= 1 if config.schedule == "shared" else c.lone
    shown = epilogue
    if config.schedule == "pingpong" or together > 1:
        shown = max(c.unhidden * epilogue, (epilogue - steps * step) / 2)
    busy = main_loop + epilogue + (waves - 1) * shown
    if config.split_k > 1:
        busy += waves * (c.exchange + c.exchange_value * values * (config.split_k - 1))
        busy += (ceil_div(waves, together) - 1) * c.start
    busy *= 1 + c.crowding * (config.blocks_per_sm > 1)

    start = (not starts_early) * (c.start + (cluster > 1) * c.cluster_start)
    busy += c.no_overlap * (config.blocks_per_sm == 1)
    filling = min(max(6 * blocks / multiprocessors - 3, 0), 1)  # From a half to two thirds.
    busy += filling * (c.fills if config.blocks_per_sm == 1 else c.fills_paired)
    if p.has_moments and not config.fuses_moments:
        busy += c.moments_launch + p.batch * p.m * p.k_bytes / c.moments_bandwidth
    weights = p.batch * p.n * p.k_bytes / c.dram_bandwidth
    if starts_early:
        return longest(c.launch + busy, weights)
    return c.launch + start + longest(busy, weights)


def _share_with_moments(config: "HopperGemm", p: Problem, waves: int) -> float:
    """The share of a block's tiles whose main loop sums their rows."""
    if not config.fuses_moments or config.swizzle_size > 1 or p.batch > 1:
        return config.fuses_moments
    tiles = ceil_div(waves, config.blocks_per_sm)
    turns = 2 if config.schedule == "pingpong" else 1
    run, across = min(tiles, _MOMENTS_RUN * turns), ceil_div(p.n, config.tile_n * config.cluster_n)
    # The slowest block counts, and some block's run then reaches into further rows.
    rows = ceil_div(run, across) + bool(across % run and run % across)
    return min(ceil_div(tiles, run) * rows * turns / tiles, 1)
