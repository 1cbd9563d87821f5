"""The cost model: how long a config should take, from the hardware's numbers."""

import functools
from collections.abc import Callable

from ..configs import (
    AmpereGemm,
    AnyGemm,
    AttentionConfig,
    Config,
    HopperAttention,
    HopperGemm,
    NormConfig,
    candidates,
)
from ..configs.base import ceil_div, shared_memory
from ..options import Options
from ..workloads import Attention, Gemm, Norm, Workload
from ..workloads.dtypes import DTYPES
from . import hopper_cost

_MULTIPROCESSORS = {80: 108, 86: 82, 87: 16, 89: 128}


@functools.lru_cache(maxsize=1024)
def estimates(workload: Workload, options: Options) -> dict[Config, float]:
    """How many times slower than the best each config should be, best first. Sizes are static."""
    clocks = {c: _CLOCKS[type(c)](c, workload, options.sm) for c in candidates(workload, options)}
    least = min(clocks.values())
    return {config: clocks[config] / least for config in sorted(clocks, key=clocks.__getitem__)}


def _multiprocessors(sm: int) -> int:
    return _MULTIPROCESSORS.get(sm, 132)


def _hopper_gemm(config: HopperGemm, gemm: Gemm, sm: int) -> float:
    return hopper_cost.clocks(config, hopper_cost.Problem.of(gemm))


# Multiply-adds a clock that one multiprocessor reaches.
_RATES = {"16bit": 900, "int8": 1800, "tf32": 400, "float16": 450, "3xtf32": 150, "exact": 80}


def _tiled_gemm(config: AmpereGemm | AnyGemm, gemm: Gemm, sm: int) -> float:
    m, n, k, batch = (max(size.coefficient, 1) for size in (gemm.m, gemm.n, gemm.k, gemm.batch))
    size = DTYPES[gemm.a.dtype].bytes
    stage = (config.tile_m + config.tile_n) * config.tile_k * size
    if isinstance(config, AmpereGemm):
        rate = _RATES.get(config.math, 100)
        bandwidth = 32 * (config.alignment * size / 16) ** 0.5 if size < 4 else 32
        latency, resident = 800 / (config.stages - 1), shared_memory(sm) // (stage * config.stages)
    else:
        rate, bandwidth, latency, resident = 300 if size <= 2 else 30, 4 * size, 1000, 3
    blocks = batch * ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n) * config.split_k
    waves = ceil_div(blocks, _multiprocessors(sm))
    busy = (
        max(config.tile_m * config.tile_n * config.tile_k / rate, stage / bandwidth) + stage / 256
    )
    step = max(busy, latency / min(waves, resident))
    tile = step * ceil_div(k, config.tile_k * config.split_k) + config.tile_m * config.tile_n / 8
    summing = 3000 + batch * m * n * config.split_k / 300 if config.split_k > 1 else 0
    return 5000 + waves * tile + summing


def _attention(config: AttentionConfig, attention: Attention, sm: int) -> float:
    batch, heads, queries, keys, head = (s.coefficient for s in attention.dimensions().values())
    waves = ceil_div(batch * heads * ceil_div(queries, config.queries), _multiprocessors(sm))
    steps = ceil_div(keys, config.keys)
    busy = steps * config.keys * (config.queries + 32) * (head + 64) / 740
    waiting = 3700 + 1400 * steps
    return 1000 + waves * busy + waiting * ceil_div(waves, config.blocks_per_sm)


def _hopper_attention(config: HopperAttention, attention: Attention, sm: int) -> float:
    batch, heads, queries, keys, head = (s.coefficient for s in attention.dimensions().values())
    waves = ceil_div(batch * heads * ceil_div(queries, config.queries), _multiprocessors(sm))
    steps = ceil_div(keys, config.keys)
    is_small = (config.queries, config.keys, config.stages) == (64, 64, 2) and head <= 64
    rounds = ceil_div(waves, 3 if is_small else config.blocks_per_sm)
    groups = ceil_div(min(queries, config.queries), 64) * waves / rounds
    # A warpgroup's products and softmax take turns. Those of several warpgroups overlap.
    busy = (steps * config.keys + 235) * (head + 64) / 128 * (9 + 5.6 * groups)
    return 1800 + rounds * busy + 250 * steps * (config.stages == 2)


def _norm(config: NormConfig, norm: Norm, sm: int) -> float:
    warps = ceil_div(norm.work.coefficient * config.row_threads // 32, 4 * _multiprocessors(sm))
    values = ceil_div(norm.width, config.row_threads * config.vector) * config.vector
    return 3000 + warps * (14 * values + 120) + 60 * (config.row_threads > 32)


_CLOCKS: dict[type[Config], Callable[..., float]] = {
    HopperGemm: _hopper_gemm,
    AmpereGemm: _tiled_gemm,
    AnyGemm: _tiled_gemm,
    AttentionConfig: _attention,
    HopperAttention: _hopper_attention,
    NormConfig: _norm,
}
