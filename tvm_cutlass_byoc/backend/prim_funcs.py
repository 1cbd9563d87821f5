"""Reads the TIR functions in TVM's partitions, which its own backend knows by their names alone.

Each is tried against the Relax ops that it should equal, on the CPU. A name proves nothing.
"""

from collections.abc import Iterator

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from ..graph import Graph, Node, map_regions, rule, sizes
from ..graph.function import Function
from ..rewrites import quantized, widen
from ..workloads import Declined
from ..workloads.dtypes import DTYPES

_DYNAMIC_SIZE = 3
# Small rows show a norm's epsilon, and rows of zeros show that it has one.
_MAGNITUDES = (1, 1e-2, 1e-3, 1e-4, 0)


def with_relax_ops(composite: relax.Function, mod: tvm.IRModule) -> relax.Function:
    """Raises Declined if a TIR function is neither a decoder of weights nor an RMSNorm."""

    @rule("call_tir")
    def respell(graph: Graph, node: Node) -> Node:
        callee, operands = node.args[0].expr, node.args[1].args
        if len(operands) == 2 and node.is_tensor and all(x.dtype in DTYPES for x in operands):
            is_decoder = operands[0].dtype == "int8"
            guesses = _decoders(graph, node) if is_decoder else _norms(graph, node, mod[callee])
            if found := _first_equal(node, list(guesses), mod):
                return found
        raise Declined(f"{callee.name_hint} does not compute what TVM's pattern takes it to")

    return map_regions(composite, lambda graph: graph.apply((respell,)), skip=lambda _: False)


def _decoders(graph: Graph, node: Node) -> Iterator[Node]:
    packed, scales = node.args[1].args
    if (
        node.rank == 2
        and all(isinstance(size, int) for size in node.shape)
        and scales.dtype == node.dtype
    ):
        k, n = map(int, node.expr.ty.shape)
        groups = int(scales.expr.ty.shape[0]) if scales.rank == 2 else 1
        bits = next((each for each in (8, 4) if packed.shape == (k, n * each / 8)), None)
        if bits and sizes.pad(scales.shape, 2) == (groups, n) and groups and k % groups == 0:
            yield quantized.decoded(
                graph, packed, graph.reshape(scales, (groups, n)), bits, node.dtype
            )


def _norms(graph: Graph, node: Node, function: tvm.tirx.PrimFunc) -> Iterator[Node]:
    """One for each number in the function that may be its epsilon."""
    x, gain = node.args[1].args
    numbers = {0.0}
    tvm_ffi.structural_walk(function.body, (tvm.tirx.FloatImm, lambda x: numbers.add(x.value)))
    if (x.shape, x.dtype, gain.shape, gain.dtype) == (
        node.shape,
        node.dtype,
        x.shape[-1:],
        x.dtype,
    ):
        for epsilon in sorted(number for number in numbers if 0 <= number < 1):
            yield graph.call(relax.op.nn.rms_norm, x, gain, axes=-1, epsilon=epsilon)


def _first_equal(node: Node, guesses: list[Node], mod: tvm.IRModule) -> Node | None:
    operands = node.args[1].args
    if not guesses or any(each.op != "leaf" for each in operands):
        return None
    probe = tvm.IRModule({node.args[0].expr: mod[node.args[0].expr]})
    probe["main"] = Function.computing(
        "main", [x.expr for x in operands], [node, *guesses]
    ).to_relax()
    try:
        run = relax.VirtualMachine(tvm.compile(widen(probe), "llvm"), tvm.cpu())["main"]
    except (RuntimeError, ValueError):
        raise Declined(
            "its TIR function does not run on a CPU, so its meaning is unknown"
        ) from None
    random, errors = np.random.default_rng(0), np.zeros(len(guesses))
    for magnitude in _MAGNITUDES[: None if operands[0].is_float else 1]:
        arrays = _sample(operands[0], magnitude, random), _sample(operands[1], 1, random)
        expected, *found = (
            x.numpy().astype("float32") for x in run(*map(tvm.runtime.tensor, arrays))
        )
        errors = np.maximum(errors, [_error(each, expected) for each in found])
    return (
        guesses[errors.argmin()]
        if errors.min() < (2e-2 if node.dtype == "bfloat16" else 3e-3)
        else None
    )


def _sample(operand: Node, magnitude: float, random: np.random.Generator) -> np.ndarray:
    shape = [size if isinstance(size, int) else _DYNAMIC_SIZE for size in operand.shape]
    if operand.is_float:
        return (magnitude * random.standard_normal(shape)).astype(DTYPES[operand.dtype].numpy)
    return random.integers(-128, 128, shape, np.int8)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest, against each value or, where that is small, a typical one."""
    if not np.array_equal(is_number := np.isfinite(expected), np.isfinite(found)):
        return np.inf
    found, expected = found[is_number], expected[is_number]
    typical = np.abs(expected).sum() / max(expected.size, 1) + 1e-30
    return float(np.max(np.abs(found - expected) / (np.abs(expected) + typical), initial=0))
