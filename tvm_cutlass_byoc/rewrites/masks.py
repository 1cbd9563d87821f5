"""An attention mask, taken apart into a causal flag and the smallest additive bias."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import relax

from ..graph import Extent, Graph, Node, sizes
from ..workloads.mask import MASKED, is_mask
from . import ops
from .broadcasts import compact
from .ramps import Ramp, combine

# `a op b` holds where `sign * (a - b) + shift <= 0`.
_COMPARISONS = {"less_equal": (1, 0), "less": (1, 1), "greater_equal": (-1, 0), "greater": (-1, 1)}
_MAX_DEPTH = 6


def split_causal(graph: Graph, bias: Node, length: Extent) -> tuple[bool, Node | None]:
    """Whether `bias` hides each query's future, and what else it adds to the scores.

    A finite fill is lifted out only when it stands alone. Beside another mask, it lets a row with
    no visible key attend to its future, which the flag would not.
    """
    terms = _flatten(bias, "add")
    for index, term in enumerate(terms):
        choice = as_choice(graph, term)
        if choice is None:
            continue
        keep, fill = choice
        conditions = conjuncts(graph, keep)
        others = [each for each in conditions if not _is_causal(each, length)]
        rest = terms[:index] + terms[index + 1 :]
        if len(others) == len(conditions) or (fill != -math.inf and (others or rest)):
            continue
        if others:
            keep = functools.reduce(functools.partial(graph.call, relax.op.logical_and), others)
            rest.append(as_bias(graph, keep, fill, term.dtype))
        add = functools.partial(graph.call, relax.op.add)
        return True, functools.reduce(add, rest) if rest else None
    return False, bias


def as_bias(graph: Graph, keep: Node, fill: float, dtype: str) -> Node:
    return graph.call(relax.op.where, keep, graph.const(0, dtype), graph.const(fill, dtype))


def negate(graph: Graph, condition: Node) -> Node:
    return graph.call(relax.op.logical_not, condition)


def as_choice(graph: Graph, term: Node) -> tuple[Node, float] | None:
    """`(keep, fill)` if `term` is zero where `keep` holds and one masking value elsewhere."""
    term = ops.under(term, "broadcast_to")
    if term.op == "const" and 0 not in term.shape:
        array = term.array.astype("float64")
        fill = float(array.min())
        if is_mask(array) and array[array != 0].max() == fill:
            return graph.const(array == 0, "bool"), fill
    if term.op == "triu" and term.args[1].number == 1 and _masks(term.args[0]):
        ones = graph.full(True, term.shape, "bool")
        return graph.call(relax.op.tril, ones, 0), term.args[0].number
    if term.op == "where":
        condition, if_true, if_false = term.args
        if if_true.number == 0 and _masks(if_false):
            return condition, if_false.number
        if if_false.number == 0 and _masks(if_true):
            return negate(graph, condition), if_true.number
    if term.op == "reshape" and sizes.pad(term.args[0].shape, term.rank) == term.shape:
        return as_choice(graph, term.args[0])
    return None


def _masks(node: Node) -> bool:
    return node.number is not None and node.number <= MASKED


def conjuncts(graph: Graph, keep: Node) -> list[Node]:
    """Conditions that all hold just where `keep` does, each as small as it can be."""

    # A mask may use one condition many times, in a number of ways that doubles at each step.
    @functools.cache
    def of(condition: Node) -> list[Node]:
        return list(dict.fromkeys(_taken_apart(graph, condition, of)))

    return of(keep)


def _taken_apart(graph: Graph, keep: Node, of: Callable[[Node], list[Node]]) -> list[Node]:
    x = keep.args[0] if keep.args else keep
    if keep.op == "logical_and":
        parts = list(keep.args)
    elif keep.op == "logical_not" and x.op == "logical_or":
        parts = [negate(graph, each) for each in x.args]
    elif keep.op == "logical_not" and x.op == "astype" and (choice := as_choice(graph, x.args[0])):
        parts = [choice[0]]
    elif keep.op == "astype" and x.op in ("multiply", "astype") and not _rounds(x):
        parts = [graph.cast(each, "bool") for each in x.args]
    elif keep.op == "reshape" and sizes.squeezed(x.shape) == sizes.squeezed(keep.shape):
        if len(parts := of(x)) == 1:
            return [compact(graph, keep)]
        parts = [graph.reshape(graph.broadcast(each, x.shape), keep.shape) for each in parts]
    else:
        return [compact(graph, keep)]
    return [each for part in parts for each in of(compact(graph, part))]


def _rounds(node: Node) -> bool:
    """Whether it is a cast that could make a zero of what was none."""
    return node.op == "astype" and node.args[0].dtype != "bool"


def _flatten(node: Node, op: str, depth: int = _MAX_DEPTH) -> list[Node]:
    if node.op != op or depth == 0:
        return [node]
    return [leaf for arg in node.args for leaf in _flatten(arg, op, depth - 1)]


def _is_causal(keep: Node, length: Extent) -> bool:
    """Whether `keep[..., i, j]` is exactly `j <= i`."""
    is_negated = False
    while keep.shape[-2:] == (length, length) and keep.dtype == "bool":
        if keep.op not in ("logical_not", "reshape", "broadcast_to"):
            break
        is_negated ^= keep.op == "logical_not"
        keep = keep.args[0]
    if keep.shape[-2:] != (length, length):
        return False
    if keep.op == "const":
        return bool(((keep.array != is_negated) == np.tri(keep.array.shape[-1])).all())
    if keep.op in _COMPARISONS and (gap := combine(keep, sign=-1)):
        sign, shift = _COMPARISONS[keep.op]
        if is_negated:
            sign, shift = -sign, 1 - shift
        return gap == Ramp(-sign * shift, (-sign, sign)).padded(keep.rank)
    triangle = ops.under(keep, "astype")
    if triangle.op == ("triu" if is_negated else "tril"):
        return triangle.args[0].number == 1 and triangle.args[1].number == int(is_negated)
    return False
