"""An attention mask, taken apart into a causal flag and the smallest additive bias."""

import math
from typing import NamedTuple

import numpy as np
from tvm import relax

from ...graph import Extent, Graph, Node, ops, sizes
from ...workloads.mask import MASKED, is_mask, outweighs_scores
from .broadcasts import compact
from .ramps import Ramp, combine

# `a op b` holds where `sign * (a - b) + shift <= 0`.
_COMPARISONS = {"less_equal": (1, 0), "less": (1, 1), "greater_equal": (-1, 0), "greater": (-1, 1)}
_MAX_DEPTH = 6


class Fill(NamedTuple):
    """`rest` where `keep` holds, and a masking value elsewhere."""

    keep: Node
    rest: Node
    fill: float


def split_causal(graph: Graph, bias: Node, length: Extent, dtype: str) -> tuple[bool, Node | None]:
    """Whether `bias` hides each query's future from scores of `dtype`, and what else it adds.

    A finite fill is lifted out only when it stands alone. Beside another mask, it lets a row with
    no visible key attend to its future, which the flag would not.
    """
    terms = _summands(bias)
    for index, term in enumerate(terms):
        choice = as_choice(graph, term)
        if choice is None or not outweighs_scores(choice[1], dtype):
            continue
        keep, fill = choice
        conditions = conjuncts(graph, keep)
        others = [each for each in conditions if not _is_causal(each, length)]
        rest = terms[:index] + terms[index + 1 :]
        if len(others) == len(conditions) or (fill != -math.inf and (others or rest)):
            continue
        if others:
            rest.append(
                as_bias(graph, graph.combine(relax.op.logical_and, others), fill, term.dtype)
            )
        return True, graph.combine(relax.op.add, rest) if rest else None
    return False, bias


def as_bias(graph: Graph, keep: Node, fill: float, dtype: str) -> Node:
    return graph.call(relax.op.where, keep, graph.const(0, dtype), graph.const(fill, dtype))


def negate(graph: Graph, condition: Node) -> Node:
    return graph.call(relax.op.logical_not, condition)


def as_fill(graph: Graph, node: Node) -> Fill | None:
    if node.op != "where":
        return None
    condition, if_true, if_false = node.args
    if _masks(if_false):
        return Fill(condition, if_true, if_false.number)
    return Fill(negate(graph, condition), if_false, if_true.number) if _masks(if_true) else None


def as_choice(graph: Graph, term: Node) -> tuple[Node, float] | None:
    """`(keep, fill)` if `term` is zero where `keep` holds and one masking value elsewhere."""
    found = []
    while filled := as_fill(graph, term := _unexpanded(term)):
        found.append((filled.keep, filled.fill))
        term = filled.rest
    if term.op == "triu" and term.args[1].number == 1 and _masks(term.args[0]):
        ones = graph.full(True, term.shape, "bool")
        found.append((graph.call(relax.op.tril, ones, 0), term.args[0].number))
    elif term.op == "const" and is_mask(array := term.array.astype("float64")):
        keep = graph.const(array == 0, "bool")
        found += ((keep, float(fill)) for fill in {array.min(), array[array != 0].max()})
    elif term.number != 0:
        return None
    if len({fill for _, fill in found}) != 1:
        return None
    return graph.combine(relax.op.logical_and, (keep for keep, _ in found)), found[0][1]


def before_truth(condition: Node) -> Node:
    """The tensor that is not zero just where `condition` holds, whatever its shape and type."""
    while condition.op == "reshape" or (condition.op == "astype" and condition.dtype == "bool"):
        condition = condition.args[0]
    return condition


def _unexpanded(node: Node) -> Node:
    """`node` before its broadcasts, and the reshapes that only put ones in front."""
    while node.op == "broadcast_to" or (
        node.op == "reshape" and sizes.pad(node.args[0].shape, node.rank) == node.shape
    ):
        node = node.args[0]
    return node


def _masks(node: Node) -> bool:
    return node.number is not None and node.number <= MASKED


def conjuncts(graph: Graph, keep: Node) -> list[Node]:
    """Conditions that all hold just where `keep` does, each as small as it can be."""
    found: dict[Node, None] = {}
    # A mask may use one condition many times, in a number of ways that doubles at each step.
    pending, seen = [keep], set()
    while pending:
        if (condition := pending.pop()) not in seen:
            seen.add(condition)
            if parts := _parts(graph, condition):
                pending += (compact(graph, part) for part in reversed(parts))
            else:
                found[compact(graph, condition)] = None
    return list(found)


def _parts(graph: Graph, keep: Node) -> list[Node]:
    """The conditions that `keep` joins in its last step. Empty if it is no conjunction."""
    x = keep.args[0] if keep.args else keep
    if keep.op == "logical_and":
        return list(keep.args)
    if keep.op == "logical_not" and x.op == "logical_or":
        return [negate(graph, each) for each in x.args]
    if keep.op == "logical_not" and x.op == "astype" and (choice := as_choice(graph, x.args[0])):
        return [choice[0]]
    if keep.op == "astype" and x.op in ("multiply", "astype") and not _rounds(x):
        return [graph.cast(each, "bool") for each in x.args]
    if keep.op == "reshape" and sizes.squeezed(x.shape) == sizes.squeezed(keep.shape):
        parts = _parts(graph, x) if x.op != "reshape" else []
        return [graph.reshape(graph.broadcast(each, x.shape), keep.shape) for each in parts]
    return []


def _rounds(node: Node) -> bool:
    """Whether it is a cast that could make a zero of what was none."""
    return node.op == "astype" and node.args[0].dtype != "bool"


def _summands(node: Node, depth: int = _MAX_DEPTH) -> list[Node]:
    if node.op != "add" or depth == 0:
        return [node]
    return [leaf for arg in node.args for leaf in _summands(arg, depth - 1)]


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
