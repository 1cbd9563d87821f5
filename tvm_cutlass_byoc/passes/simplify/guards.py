"""The guards that exporters put after a softmax, so that a fully masked row gives zeros."""

import math

from ...graph import Node, ops


def unguarded(node: Node) -> Node | None:
    """The softmax, if `node` only zeroes its rows whose scores are all -inf, as attention does."""
    if node.op != "where":
        return None
    condition, if_true, if_false = node.args
    for weights, zero, is_negated in ((if_false, if_true, False), (if_true, if_false, True)):
        softmax = ops.uncast(weights)
        if zero.number != 0 or softmax.op != "nn.softmax" or weights.shape != node.shape:
            continue
        test, is_negated = _truth(condition, is_negated)
        if test.op == "isnan" and not is_negated and ops.uncast(test.args[0]) is softmax:
            return weights
        if _tests_masked_row(test, is_negated, softmax.args[0]):
            return weights
    return None


def _tests_masked_row(test: Node, is_negated: bool, scores: Node) -> bool:
    """Whether `test` is `all(scores == -inf)` along each row, or its negation as stated."""
    reduction = ops.under(test, "reshape")
    if reduction.op != ("max" if is_negated else "min") or test.shape != (*scores.shape[:-1], 1):
        return False
    if not ops.is_last_axis(reduction.attrs.axis, reduction.args[0].rank):
        return False
    # not any(x) is all(not x).
    each, is_negated = _truth(reduction.args[0], is_negated)
    if each.op != ("not_equal" if is_negated else "equal"):
        return False
    return any(
        ops.uncast(x) is ops.uncast(scores) and lowest.number == -math.inf
        for x, lowest in ops.either_order(each)
    )


def _truth(node: Node, is_negated: bool) -> tuple[Node, bool]:
    """The test under negations, and under the casts that let `max` and `min` reduce booleans."""
    while node.op == "logical_not" or _keeps_truth(node):
        is_negated ^= node.op == "logical_not"
        node = node.args[0]
    return node, is_negated


def _keeps_truth(node: Node) -> bool:
    if node.op == "astype":
        return "bool" in (node.dtype, node.args[0].dtype)
    is_against_zero = node.op in ("greater", "not_equal") and node.args[1].number == 0
    return is_against_zero and ops.under(node.args[0], "reshape").op in ("max", "min")
