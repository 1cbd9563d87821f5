"""Reads the TIR functions in TVM's partitions, which its own backend knows by their names alone.

A name proves nothing, and nor does a trial on a few values. So each function's formula is matched
against that of an RMSNorm or of a decoder of weights.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from ..graph import Graph, Node, map_regions, rule, sizes
from ..graph.own_ops import decoded
from ..workloads import Declined
from .formulas import SUMMED, Term, formula_of, index

_POWERS = {"Mul": (1, 1), "Div": (1, -1), "sqrt": (0.5,), "rsqrt": (-0.5,)}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "Cast": np.asarray,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}
# How far the 1 / N of a mean may be rounded, by the type of the rows.
_TOLERANCE = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-23}


def with_relax_ops(composite: relax.Function, mod: tvm.IRModule) -> relax.Function:
    """Raises Declined if a TIR function is neither a decoder of weights nor an RMSNorm."""

    @rule("call_tir")
    def respell(graph: Graph, node: Node) -> Node:
        callee, operands = node.args[0].expr, node.args[1].args
        fault = f"{callee.name_hint} does not compute what TVM's pattern takes it to"
        if len(operands) != 2 or len(mod[callee].params) != 3 or node.dtype not in _TOLERANCE:
            raise Declined(fault)
        try:
            formula = formula_of(mod[callee])
        except Declined as reason:
            raise Declined(f"the meaning of {callee.name_hint} is unknown: {reason}") from None
        match = _decoder if operands[0].dtype == "int8" else _norm
        if found := match(graph, node, _product(formula, node.dtype)):
            return found
        raise Declined(fault)

    return map_regions(composite, lambda graph: graph.apply((respell,)), skip=lambda _: False)


class _Product(NamedTuple):
    coefficient: float
    powers: Mapping[Term, float]


def _product(term: Term, dtype: str) -> _Product:
    """A term as its factors, less any casts that round no more than `dtype` does."""
    floats = (dtype, "float32", "float64")
    if term.dtype not in floats or any(each.dtype not in floats for each in term.arguments):
        return _Product(1, {term: 1})
    if term.op == "number" and term.value > 0:
        return _Product(term.value, {})
    if term.op == "Cast":
        return _product(term.arguments[0], dtype)
    coefficient, powers = 1.0, Counter[Term]()
    for argument, exponent in zip(term.arguments, _POWERS.get(term.op, ()), strict=False):
        # What is under a root stays whole, since the root of a square is not its base.
        part = _Product(1, {argument: 1}) if exponent % 1 else _product(argument, dtype)
        coefficient *= part.coefficient**exponent
        powers.update({factor: power * exponent for factor, power in part.powers.items()})
    return _Product(coefficient, powers) if term.op in _POWERS else _Product(1, {term: 1})


def _norm(graph: Graph, node: Node, product: _Product) -> Node | None:
    """x[..., j] * gain[j] * (sum(x[..., k] ** 2) / N + epsilon) ** -0.5"""
    x, gain = node.args[1].args
    types = x.shape, x.dtype, gain.shape, gain.dtype
    if not x.rank or types != (node.shape, node.dtype, x.shape[-1:], x.dtype):
        return None
    *row, column = map(index, range(x.rank))
    own, summed = (Term("load", x.dtype, (*row, each), 0) for each in (column, SUMMED))
    radicand = next((each for each, power in product.powers.items() if power == -0.5), own)
    if product != (1, {own: 1, Term("load", x.dtype, (column,), 1): 1, radicand: -0.5}):
        return None
    parts = [_product(each, x.dtype) for each in radicand.arguments if radicand.op == "Add"]
    epsilon = sum(part.coefficient for part in parts if not part.powers)
    means = [part for part in parts if part.powers] if epsilon else [_product(radicand, x.dtype)]
    if len(means) != 1 or list(means[0].powers.values()) != [1]:
        return None
    (total,) = means[0].powers
    if total.op != "sum" or total.value != x.shape[-1]:
        return None
    square = _product(total.arguments[0], x.dtype)
    factor = means[0].coefficient * square.coefficient * total.value
    if square.powers != {summed: 2} or not math.isclose(factor, 1, rel_tol=_TOLERANCE[x.dtype]):
        return None
    return graph.call(relax.op.nn.rms_norm, x, gain, axes=-1, epsilon=epsilon)


def _decoder(graph: Graph, node: Node, product: _Product) -> Node | None:
    """float(the integer that column j has in packed[i, j // per_byte]) * scales[i // group, j]"""
    packed, scales = node.args[1].args
    is_static = all(isinstance(size, int) for size in (*node.shape, *scales.shape))
    if node.rank != 2 or not is_static or scales.dtype != node.dtype:
        return None
    k, n = map(int, node.expr.ty.shape)
    groups = int(scales.expr.ty.shape[0]) if scales.rank == 2 else 1
    bits = next((each for each in (8, 4) if packed.shape == (k, n * each / 8)), None)
    if not (bits and sizes.pad(scales.shape, 2) == (groups, n) and groups and k % groups == 0):
        return None
    factors = {factor.op: factor for factor in product.powers}
    if factors.keys() != {"Cast", "load"} or product != (1, dict.fromkeys(factors.values(), 1)):
        return None

    # The integers are compared for every byte in every column, which is all that can occur.
    rows, columns = np.ogrid[:k, :n]
    every_byte, place = np.arange(-128, 128)[:, None], columns % (8 // bits)
    scale, (value,) = factors["load"], factors["Cast"].arguments
    wanted = {
        0: (rows, columns // (8 // bits)),
        1: (rows // (k // groups), columns)[-scales.rank :],
    }

    def is_in_place(load: Term, parameter: int) -> bool:
        found = (_integers(each, {index(0): rows, index(1): columns}) for each in load.arguments)
        pairs = zip(found, wanted[parameter], strict=False)
        return load.value == parameter and all(a is not None and (a == b).all() for a, b in pairs)

    bytes_read = {load: every_byte for load in _loads(value) if is_in_place(load, 0)}
    found = _integers(value, {index(1): columns, **bytes_read})
    expected = (every_byte << 8 - bits * (place + 1)).astype(np.int8) >> 8 - bits
    if not is_in_place(scale, 1) or found is None or not (found == expected).all():
        return None
    return decoded(graph, packed, graph.reshape(scales, (groups, n)), bits, node.dtype)


def _loads(term: Term) -> list[Term]:
    return [term] if term.op == "load" else [x for each in term.arguments for x in _loads(each)]


def _integers(term: Term, known: Mapping[Term, np.ndarray]) -> np.ndarray | None:
    """The values of a term, if it is integer arithmetic on the known terms alone."""
    if not term.dtype.startswith(("int", "uint")):
        return None
    if term in known or term.op == "number":
        return np.asarray(known.get(term, term.value)).astype(term.dtype)
    arguments = [_integers(each, known) for each in term.arguments]
    if term.op not in _ON_INTEGERS or any(each is None for each in arguments):
        return None
    with np.errstate(all="ignore"):
        return _ON_INTEGERS[term.op](*arguments).astype(term.dtype)
