"""The steps between the product of Q and K and the softmax, as a scale and one additive bias.

A fill replaces a score, and a kernel only adds to one. So the bias is what the steps make of a
score of zero, and each filled score must be lost in its fill:

    where(keep, scores + a, fill) + b    =>    scores + (where(keep, a, fill) + b)

A fill that is low enough loses it in fp32's rounding. A higher one is lowered, if that keeps the
order of all masks. Otherwise the filled keys become zeros, if they are the same for every query.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from ...graph import Extents, Graph, Node, ops, reachable, sizes
from ...workloads.dtypes import rounded
from ...workloads.mask import MASKED, SWALLOWING, outweighs_scores
from . import masks
from .broadcasts import compact

MAX_STEPS = 12
# A lowered fill lies between this and SWALLOWING, and so above every fill that stays as it is.
_FLOOR = 10 * SWALLOWING
# A bias that is this many times smaller than a fill is never taken for it.
_MARGIN = 16


@dataclass(frozen=True)
class Term:
    """One step, on scores of shape `frame`."""

    frame: Extents
    value: Node  # A bias to add, or with `fill`, where the scores are kept.
    factor: float = 1.0  # The bias is multiplied by this.
    fill: float | None = None

    def times(self, factor: float) -> "Term":
        return replace(self, factor=self.factor * factor, fill=self.fill and self.fill * factor)

    @property
    def shows_scores(self) -> bool:
        """Whether it is a fill that would not swallow the scores that it is added to."""
        return self.fill is not None and self.fill > _FLOOR

    def spread(self, graph: Graph, shape: Extents) -> Node:
        return graph.reshape(graph.broadcast(self.value, self.frame), shape)


@dataclass(frozen=True)
class Scores:
    product: Node
    scale: float = 1.0
    terms: tuple[Term, ...] = ()


def read_scores(graph: Graph, node: Node, steps: int = MAX_STEPS) -> Scores | None:
    """`node` as a scaled matmul, and the terms that follow it in order."""
    if node.op == "matmul":
        return Scores(node)
    if steps == 0:
        return None

    def read(inner: Node) -> Scores | None:
        return read_scores(graph, inner, steps - 1) if inner.shape == node.shape else None

    if node.op == "reshape" or ops.is_float_cast(node):
        keeps_rows = node.args[0].shape[-1:] == node.shape[-1:]
        return read_scores(graph, node.args[0], steps - 1) if keeps_rows else None
    if scaled := ops.scaled(node):
        scores, factor = read(scaled[0]), scaled[1]
        if scores is None or factor <= 0:
            return None
        terms = tuple(term.times(factor) for term in scores.terms)
        are_masks = all(term.fill is None or term.fill <= MASKED for term in terms)
        return Scores(scores.product, scores.scale * factor, terms) if are_masks else None

    for x, learnt in ops.either_order(node) if node.op == "multiply" else ():
        is_by_query = learnt.is_fixed and learnt.shape[-1:] == (1,)
        if is_by_query and (scores := read(x)) and scores.product.shape == node.shape:
            return None if scores.terms else _with_scaled_queries(graph, scores, learnt)

    readings = []
    if node.op == "add":
        readings = [(x, Term(node.shape, bias)) for x, bias in ops.either_order(node)]
    elif node.op == "subtract":
        readings = [(node.args[0], Term(node.shape, node.args[1], factor=-1.0))]
    elif filled := masks.as_fill(graph, node):
        readings = [(filled.rest, Term(node.shape, filled.keep, fill=filled.fill))]
    for inner, term in readings:
        if scores := read(inner):
            return replace(scores, terms=(*scores.terms, term))
    return None


def _with_scaled_queries(graph: Graph, scores: Scores, factor: Node) -> Scores:
    """A learnt factor for each head, as cosine attention has, moves onto Q."""
    q, k = scores.product.args
    scaled = graph.call(relax.op.multiply, graph.cast(q, factor.dtype), factor)
    return replace(scores, product=graph.rebuild(scores.product, [graph.cast(scaled, q.dtype), k]))


def with_swallowing_fills(terms: Sequence[Term], dtype: str) -> list[Term] | None:
    """The terms with each high fill lowered, if no query's weights can change by that."""
    for index, term in enumerate(terms):
        if term.fill is None or not term.shows_scores:
            continue
        earlier = (each for each in terms[:index] if each.fill is None)
        if (
            not outweighs_scores(term.fill, dtype)
            or any(each.fill is None for each in terms[index:])
            or any(_may_reach(each, -term.fill / _MARGIN) for each in earlier)
        ):
            return None
    return [
        replace(term, fill=_FLOOR * math.log(-term.fill, -_FLOOR))
        if term.fill and term.shows_scores
        else term
        for term in terms
    ]


def without_filled_keys(
    graph: Graph, k: Node, terms: Sequence[Term], shape: Extents
) -> Node | None:
    """K, as [batch, head, feature, key], with zeros under each high fill."""
    for term in (term for term in terms if term.shows_scores):
        keep = compact(graph, term.spread(graph, shape))
        if sizes.pad(keep.shape, 4)[2] != 1:
            return None
        k = graph.call(relax.op.where, keep, k, graph.const(0, k.dtype))
    return k


def bias_of(graph: Graph, terms: Sequence[Term], shape: Extents, dtype: str) -> Node | None:
    """What the terms make of scores of zero, in `dtype` if that holds it."""

    def fits(term: Term) -> bool:
        if term.fill is None:
            return term.factor == 1 and term.value.dtype == dtype
        with np.errstate(over="ignore"):
            return float(rounded(np.array(term.fill, "float32"), dtype)) == term.fill

    dtype = dtype if all(map(fits, terms)) else "float32"
    bias = graph.const(0, dtype)
    for term in terms:
        value = term.spread(graph, shape)
        if term.fill is None:
            value = graph.times(graph.cast(value, dtype), term.factor)
            bias = graph.call(relax.op.add, bias, value)
        elif term.fill == -math.inf:  # As a sum, its causal part can become a flag.
            bias = graph.call(relax.op.add, bias, masks.as_bias(graph, value, term.fill, dtype))
        else:
            bias = graph.call(relax.op.where, value, bias, graph.const(term.fill, dtype))
    return bias if terms else None


def _may_reach(term: Term, size: float) -> bool:
    """Whether a bias may hold a mask from this size up to the floor.

    A mask comes from a constant or an input. Weights and products hold none.
    """
    sources = reachable(
        [term.value], lambda x: () if x.op == "matmul" or x.dtype == "bool" else x.args
    )
    for node in sources:
        if node.is_float and node.op == "leaf" and not node.is_fixed:
            return True
        if node.is_float and node.op == "const":
            found = np.abs(node.array.astype("float64") * term.factor)
            if ((size <= found) & (found < -_FLOOR)).any():
                return True
    return False
