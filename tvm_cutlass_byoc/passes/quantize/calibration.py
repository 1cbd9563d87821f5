"""Chooses each layer's scale, or keeps it in 16 bits, from what it sees in runs on the CPU."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import tvm_ffi
from tqdm import tqdm
from tvm import relax

from ...graph import Node
from ...runtime.manifest import Recipe
from ...workloads.dtypes import rounded, shared_array
from .. import Program
from ..simplify.linear import rows_of
from .float8 import FLOAT8, LARGEST, SMALLEST_PEAK, Readers, find_readers

Arrays = Mapping[str, np.ndarray]

# How far past the largest value that was seen a tensor may reach before it saturates, at least.
_HEADROOM, _HEADROOM_FOR_NOISE = 2, 8
# Rounding both operands to e4m3 moves a product by 3.7%, or more where it cancels or underflows.
_MOST_LOSS = 0.06
_NEARLY_AS_GOOD = 1.05  # A loss, over that of the smallest scale.
_LARGER_SCALES = 8  # The powers of two that are tried above the smallest.
_SAMPLED_ROWS = 128
_MOST_EXPONENT = 14  # fp16 holds a power of two this large, and its inverse.


class Scales(NamedTuple):
    recipe: Recipe | None  # None for a build that is not in fp8.
    # For each floating-point input, the magnitude past which some layer's input may saturate.
    input_limits: Mapping[str, float]


class Observer:
    """Keeps the largest value of one tensor, and an even sample of its rows."""

    def __init__(self, can_scale: bool) -> None:
        self._can_scale = can_scale
        self._random = np.random.default_rng(0)
        self.largest = 0.0
        self._rows: list[tuple[float, np.ndarray]] = []
        self._weights: Sequence[tvm_ffi.Tensor] = ()

    def __call__(self, given: tvm_ffi.Tensor, *others: tvm_ffi.Tensor) -> None:
        *self._weights, passed_on = others
        values = shared_array(given, str(given.dtype))
        shared_array(passed_on, str(given.dtype))[:] = values
        rows = values.reshape(-1, given.shape[-1])
        self.largest = np.abs(values.astype("float32")).max(initial=self.largest)
        lots = self._random.random(len(rows))
        self._rows += [(lots[n], rows[n].copy()) for n in lots.argsort()[:_SAMPLED_ROWS]]
        self._rows = sorted(self._rows, key=lambda pair: pair[0])[:_SAMPLED_ROWS]

    def choice(self, saw_noise: bool) -> float | str:
        """The scale, or why there is none."""
        if not 0 < self.largest < math.inf:
            return "in calibration its input was all zeros, or not finite"
        reach = float(self.largest) * (_HEADROOM_FOR_NOISE if saw_noise else _HEADROOM)
        least = max(math.ceil(math.log2(reach / LARGEST)), -_MOST_EXPONENT)
        if least > (_MOST_EXPONENT if self._can_scale else 0):
            return f"its input reaches {self.largest:.3g}, which leaves fp8 too little room"
        larger = range(least, min(least + _LARGER_SCALES * saw_noise, _MOST_EXPONENT) + 1)
        exponents = sorted({*(larger if self._can_scale else ()), *[0] * (least <= 0)})
        losses = self._losses([2.0**each for each in exponents])
        # Real tokens reach 80 times as far as random ones in BERT, so the largest good scale wins.
        # After real ones that is 1, which saves the epilogue a multiplication.
        best = np.flatnonzero(~(losses > _NEARLY_AS_GOOD * losses[0]))[-1]
        if not losses[best] <= _MOST_LOSS:
            return f"it would lose {losses[best]:.1%} of its product, and may lose {_MOST_LOSS:.0%}"
        return 2.0 ** exponents[best]

    def _losses(self, scales: Sequence[float]) -> np.ndarray:
        """For each scale, the mean relative error of a row of the product that suffers most."""
        x = np.stack([row for _, row in self._rows]).astype("float32")
        losses = np.zeros(len(scales))
        for tensor in self._weights:
            # The first of a mixture's experts stands for them all.
            matrices = shared_array(tensor, str(tensor.dtype)).reshape(-1, *tensor.shape[-2:])
            weight = matrices[0].astype("float32")
            columns = np.abs(weight).max(1, keepdims=True, initial=SMALLEST_PEAK) / LARGEST
            exact, coarse = x @ weight.T, _through_float8(weight, columns)
            errors = (_through_float8(x, scale) @ coarse.T - exact for scale in scales)
            sizes = np.linalg.norm(exact, axis=1) + SMALLEST_PEAK
            means = [np.mean(np.linalg.norm(error, axis=1) / sizes) for error in errors]
            losses = np.maximum(losses, means)
        return losses


def calibrate(
    program: Program,
    runner: Callable[[Program], Callable[..., object]],
    batches: Sequence[Arrays],
    measured: Sequence[str],
    are_noise: bool,
) -> Scales:
    """`program` has come as far as quantizing, and `runner` gives what runs it.

    `measured` names the inputs whose magnitude the layers' inputs may follow.
    """
    observers, replacements = [], dict[Node, Node]()
    with ExitStack() as registered:
        for readers in (found := find_readers(program)):
            observers.append(Observer(readers.can_scale))
            name = f"tvm_cutlass.observe.{uuid.uuid4().hex}"
            tvm_ffi.register_global_func(name, observers[-1])
            registered.callback(tvm_ffi.remove_global_func, name)
            replacements |= _observed(readers, name)
        if not found:
            return Scales((), {})
        for graph in program.functions["main"].graphs:
            graph.substitute(replacements)
        run = runner(program)
        for batch in tqdm(batches, "calibrating", unit="batch", leave=False, disable=None, delay=1):
            run(**batch)
    recipe = tuple(observer.choice(are_noise) for observer in observers)
    pairs = zip(recipe, observers, strict=True)
    rooms = [LARGEST * scale / seen.largest for scale, seen in pairs if isinstance(scale, float)]
    peaks = {name: max(_peak(batch[name]) for batch in batches) for name in measured if rooms}
    limits = {name: float(max(peak, SMALLEST_PEAK) * min(rooms)) for name, peak in peaks.items()}
    return Scales(recipe, limits)


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _observed(readers: Readers, name: str) -> dict[Node, Node]:
    """The layers, reading their input through the function of that name."""
    graph, rows = readers.graph, readers.rows
    weights = (rows_of(graph, layer) for layer in readers.layers)
    arguments = graph.call(relax.Tuple, [rows, *weights])
    seen = graph.call(relax.call_dps_packed, name, arguments, rows.expr.ty)
    return {layer: graph.rebuild(layer, [seen, *layer.args[1:]]) for layer in readers.layers}


def _through_float8(values: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    return rounded(values / scale, FLOAT8).astype("float32") * scale
