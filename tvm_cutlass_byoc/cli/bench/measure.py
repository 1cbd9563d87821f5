"""Times engines against each other, and checks their outputs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...checking.comparison import relative_error
from .autotvm import OldTvm
from .engines import Engine

WARM_UP_ROUNDS = 3


@dataclass(frozen=True)
class Latency:
    median_ms: float
    # Between the first and the third quartile.
    spread_ms: float


def time_once(engine: Engine) -> float:
    """The wall time of a call and a synchronize, in milliseconds."""
    if isinstance(engine, OldTvm):
        return engine.time_ms()
    start = time.perf_counter()
    engine()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def time_interleaved(
    engines: Mapping[str, Engine], rounds: int = 50, *, rehearse: bool = False, rest_s: float = 0
) -> dict[str, Latency]:
    """The engines take turns, so that a drift of the GPU's clock touches all alike.

    With `rehearse`, an untimed call opens each turn. Eager PyTorch slows the next call of any other
    engine, by tens of microseconds. A rest before each turn keeps the GPU under its power limit,
    where long calls vary a tenth as much.
    """
    torch.cuda.synchronize()
    samples: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name, engine in engines.items():
            if rest_s:
                time.sleep(rest_s)
            if rehearse:
                time_once(engine)
            samples[name].append(time_once(engine))
    quartiles = {
        name: np.percentile(times[WARM_UP_ROUNDS:], (25, 50, 75)) for name, times in samples.items()
    }
    return {name: Latency(float(mid), float(q3 - q1)) for name, (q1, mid, q3) in quartiles.items()}


def relative_errors(outputs: Sequence[Any], references: Sequence[Any]) -> list[float]:
    """Each output's error in the L2 norm."""
    arrays = (
        [torch.from_dlpack(x).double().numpy(force=True) for x in xs]
        for xs in (outputs, references)
    )
    return [relative_error(*pair) for pair in zip(*arrays, strict=True)]
