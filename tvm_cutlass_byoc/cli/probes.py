"""One small call of each kernel family, which `doctor` runs on the user's own GPU."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from ..compiling import simulate
from ..errors import CutlassError
from ..gpus import GPUS
from ..options import Options
from ..pipeline import compile_model
from ..runtime.model import load

# The limits are on the largest error over the largest value, and allow several roundings.
_LIMITS = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float8_e4m3fn": 1e-2, "int8": 0}


class Probe(NamedTuple):
    name: str
    dtype: str
    body: Callable[..., relax.Expr]
    shapes: Sequence[tuple[int, ...]]  # An input's, and then the weights'.


def _normalized(x: relax.Expr, gain: relax.Expr, shift: relax.Expr) -> relax.Expr:
    return op.nn.layer_norm(x, gain, shift, axes=-1)


def _norm_between_layers(x: Any, first: Any, gain: Any, shift: Any, second: Any) -> relax.Expr:
    return op.linear(_normalized(op.linear(x, first), gain, shift), second)


def _attention(packed: relax.Expr) -> relax.Expr:
    packed = relax.BlockBuilder.current().emit(packed)
    batch, seq, width = map(int, packed.ty.shape.values)
    parts, shape = op.split(packed, 3, axis=2), (batch, seq, width // (3 * 64), 64)
    return op.nn.attention(*(op.reshape(parts[n], shape) for n in range(3)))


def _gated(x: relax.Expr, gate: relax.Expr, up: relax.Expr) -> relax.Expr:
    return op.multiply(op.nn.silu(op.linear(x, gate)), op.linear(x, up))


def _rotary(x: Any, weight: Any, cosines: Any, sines: Any) -> relax.Expr:
    """One head, whose halves are rotated."""
    q, k, v = (op.split(op.linear(x, weight), 3, axis=3)[n] for n in range(3))
    halves = (op.split(head, 2, axis=3) for head in (q, k))
    turned = (op.concat([op.negative(pair[1]), pair[0]], axis=3) for pair in halves)
    q, k = (a * cosines + b * sines for a, b in zip((q, k), turned, strict=True))
    return op.nn.attention(q, k, v, scale=tvm.tirx.FloatImm("float32", 0.02))


def _convolutions(x: Any, filters: Any, depthwise: Any) -> relax.Expr:
    scale = relax.const(1 / 24, "float16")  # The filters' 576 values each have a variance of 1.
    y = op.nn.max_pool2d(op.nn.conv2d(x, filters, padding=1) * scale, 2, 2)
    return op.nn.conv2d(y, depthwise, padding=1, groups=64)


def _experts(x: Any, weights: Any) -> relax.Expr:
    """The first columns of `x` are the scores, so no rounding can change the choice."""
    scores = op.strided_slice(x, [1], [0], [8])
    ids = op.strided_slice(op.argsort(scores, descending=True), [1], [0], [2])
    return op.sum(op.matmul(op.take(weights, ids, 0, "clip"), op.reshape(x, (300, 1, 128, 1))), 1)


def _packed(x: Any, weight: Any, scales: Any) -> relax.Expr:
    values = op.astype(op.astype(weight * relax.const(500, "float16"), "int8"), "float16")
    groups = op.reshape(values, (*scales.ty.shape.values[:2], 128)) * (
        scales * relax.const(1 / 512, "float16")
    )
    return op.linear(x, op.reshape(groups, weight.ty.shape))


def probes_for(sm: int) -> list[Probe]:
    dense, odd = [(1000, 768), (2304, 768)], [(100, 75), (50, 75)]
    layers = [(200, 128), (256, 128), (256,), (256,), (128, 256)]
    probes = [
        *(Probe("GEMM", dtype, op.linear, dense) for dtype in ("float16", "bfloat16", "float32")),
        Probe("GEMM", "float8_e4m3fn", lambda x, w: op.linear(x, w, out_dtype="float32"), dense),
        Probe("GEMM", "int8", lambda x, w: op.linear(x, w, out_dtype="int32"), dense),
        Probe("unaligned GEMM", "float16", op.linear, odd),
        Probe("deep GEMM", "float16", op.linear, [(40, 8200), (200, 8200)]),
        Probe("GEMM with moments", "float16", _norm_between_layers, layers),
        Probe("packed weights", "float16", _packed, [*dense, (2304, 6, 1)]),
        Probe("gated GEMM", "float16", _gated, [*dense, dense[1]]),
        Probe("rotary", "float16", _rotary, [(8, 300, 1, 128), (192, 128), *[(300, 1, 64)] * 2]),
        *(Probe("attention", t, _attention, [(8, 300, 384)]) for t in ("float16", "float32")),
        Probe(
            "convolutions",
            "float16",
            _convolutions,
            [(4, 64, 20, 20), (64, 64, 3, 3), (64, 1, 3, 3)],
        ),
        Probe("experts", "float16", _experts, [(300, 128), (8, 200, 128)]),
        Probe("norm", "float16", _normalized, [(200, 768), (768,), (768,)]),
    ]
    if sm in GPUS and GPUS[sm].has_wgmma:
        shapes = [(60, 128, 128), (384, 128)]  # Enough heads that one kernel beats two.
        probes.append(
            Probe("joined attention", "float16", lambda x, w: _attention(op.linear(x, w)), shapes)
        )
    return probes


def try_all(probes: Sequence[Probe], sm: int) -> Iterator[tuple[bool, str]]:
    """Whether each is right, and a line about it. One build serves all, unless it fails."""
    try:
        errors = _errors(probes, sm)
    except (CutlassError, RuntimeError, ValueError) as failure:
        if len(probes) == 1:
            yield False, f"{probes[0].name}, {probes[0].dtype}: {failure}"
        else:
            for probe in probes:
                yield from try_all([probe], sm)
        return
    for probe, error in zip(probes, errors, strict=True):
        is_right = error <= _LIMITS[probe.dtype]
        remedy = "" if is_right else ", which is wrong. Do not serve on this GPU, and report it."
        yield is_right, f"{probe.name}, {probe.dtype}: an error of {error:.0e}{remedy}"


def _errors(probes: Sequence[Probe], sm: int) -> list[float]:
    mod, inputs, weights = model_of(probes)
    with tempfile.TemporaryDirectory() as folder:
        outputs = load(compile_model(mod, weights, folder, sm, tune=False, check=False))(**inputs)
    expected = [
        x.astype("float64") for x in simulate(mod, weights, Options(sm, tune=False))(**inputs)
    ]
    return [
        float(np.abs(found.astype("float64") - right).max() / np.abs(right).max())
        for found, right in zip(outputs, expected, strict=True)
    ]


def model_of(probes: Sequence[Probe]) -> tuple[tvm.IRModule, dict[str, Any], dict[str, Any]]:
    """A module with an output for each probe, and random inputs and weights for it."""
    random = np.random.default_rng(0)
    inputs: dict[str, Any] = {}
    weights: dict[str, Any] = {}
    operands = []
    for number, probe in enumerate(probes):
        operands.append(names := [f"x{number}_{place}" for place in range(len(probe.shapes))])
        for place, (name, shape) in enumerate(zip(names, probe.shapes, strict=True)):
            scale = shape[1] ** -0.5 if place and len(shape) == 2 else 1
            values = random.standard_normal(shape) * (20 if probe.dtype == "int8" else scale)
            (weights if place else inputs)[name] = values.astype(probe.dtype)
    tensors = {
        name: relax.Var(name, relax.TensorType(array.shape, str(array.dtype)))
        for name, array in (inputs | weights).items()
    }
    builder = relax.BlockBuilder()
    with builder.function("main", list(tensors.values()), {"num_input": len(inputs)}):
        with builder.dataflow():
            results = [
                builder.emit(probe.body(*map(tensors.get, names)))
                for probe, names in zip(probes, operands, strict=True)
            ]
            result = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(result)
    return builder.get(), inputs, weights
