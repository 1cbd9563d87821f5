"""GELU and SiLU, recognised by their algebra and not by the order of their ops.

Each is a polynomial in `x` and in one gate (erf, tanh or sigmoid) of a polynomial in `x`. Both
polynomials are multiplied out and compared with a row of `ACTIVATIONS`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tvm import relax

from ...graph import Graph, Node, rule

Polynomial = dict[tuple[int, int], float]  # {(power of x, power of the gate): coefficient}


@dataclass(frozen=True)
class Activation:
    op: Callable[[relax.Expr], relax.Expr]
    inner: Polynomial
    outer: Polynomial


_HALF_X_TIMES_ONE_PLUS_GATE = {(1, 0): 0.5, (1, 1): 0.5}
_TANH_SLOPE = math.sqrt(2 / math.pi)
# Each activation is found by the op of its gate.
ACTIVATIONS = {
    "erf": Activation(relax.op.nn.gelu, {(1, 0): math.sqrt(0.5)}, _HALF_X_TIMES_ONE_PLUS_GATE),
    "tanh": Activation(
        relax.op.nn.gelu_tanh,
        {(1, 0): _TANH_SLOPE, (3, 0): 0.044715 * _TANH_SLOPE},
        _HALF_X_TIMES_ONE_PLUS_GATE,
    ),
    "sigmoid": Activation(relax.op.nn.silu, {(1, 0): 1.0}, {(1, 1): 1.0}),
}
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "power", "square", "astype")
# How far a coefficient may be off: two roundings in the coarsest type that it passed through.
# Scripts often write fp32 constants with six digits.
_TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 5e-6, "float64": 1e-14}
_MAX_DEPTH = 7


@rule("multiply", "divide", "add")
def recognize_activation(graph: Graph, node: Node) -> Node | None:
    """x * 0.5 * (1 + erf(x / sqrt(2)))  ->  gelu(x)"""
    if not node.is_float:
        return None
    outside = _operands(node)
    for gate in (each for each in outside if each.op in ACTIVATIONS):
        activation = ACTIVATIONS[gate.op]
        for x in _operands(gate.args[0]):
            if x not in outside or x.shape != node.shape or x.op == "const":
                continue
            seen = {x.dtype}
            inner = _expand(gate.args[0], {x: {(1, 0): 1.0}}, seen)
            outer = _expand(node, {x: {(1, 0): 1.0}, gate: {(0, 1): 1.0}}, seen)
            tolerance = max(_TOLERANCE.get(dtype, 0) for dtype in seen)
            is_inner = _is_close(inner, activation.inner, tolerance)
            if is_inner and _is_close(outer, activation.outer, tolerance):
                finer = min(x.dtype, node.dtype, key=_TOLERANCE.__getitem__)
                return graph.cast(graph.call(activation.op, graph.cast(x, finer)), node.dtype)
    return None


def _operands(node: Node) -> dict[Node, None]:
    """`node` and what it is computed from by arithmetic alone, nearest first."""
    found, level = {node: None}, [node]
    for _ in range(_MAX_DEPTH):
        args = (a for each in level if each.op in _ARITHMETIC for a in _with_casts(each.args))
        level = [arg for arg in dict.fromkeys(args) if arg.is_float and arg not in found]
        found.update(dict.fromkeys(level))
    return found


def _with_casts(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node and what it is a cast of. Casts do not count towards a depth."""
    for node in nodes:
        yield node
        if node.op == "astype":
            yield from _with_casts(node.args)


def _expand(
    node: Node, known: dict[Node, Polynomial], dtypes: set[str], depth: int = _MAX_DEPTH
) -> Polynomial | None:
    """`node` as a polynomial in the `known` nodes. Collects the types that it passes through."""
    if node in known:
        return known[node]
    if not node.is_float or depth < 0:
        return None
    dtypes.add(node.dtype)
    if node.number is not None:
        return {(0, 0): node.number}
    if node.op not in _ARITHMETIC:
        return None
    terms = []
    for arg in node.args:
        if (term := _expand(arg, known, dtypes, depth - (node.op != "astype"))) is None:
            return None
        terms.append(term)
    a, b, number = terms[0], terms[-1], node.args[-1].number
    match node.op:
        case "astype":
            return a
        case "add" | "subtract":
            sign = 1 if node.op == "add" else -1
            return {key: a.get(key, 0) + sign * b.get(key, 0) for key in a | b}
        case "multiply" | "square":
            return _times(a, b)
        case "divide" if number:
            return _times(a, {(0, 0): 1 / number})
        case "power" if number in (2, 3):
            return _times(a, a if number == 2 else _times(a, a))
    return None


def _times(a: Polynomial | None, b: Polynomial | None) -> Polynomial | None:
    if a is None or b is None or len(a) * len(b) > 16:
        return None
    result: Polynomial = defaultdict(float)
    for (i, j), left in a.items():
        for (k, m), right in b.items():
            result[i + k, j + m] += left * right
    return result


def _is_close(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    return (
        found is not None
        and found.keys() == wanted.keys()
        and all(math.isclose(found[key], wanted[key], rel_tol=tolerance) for key in wanted)
    )


RULES = (recognize_activation,)
