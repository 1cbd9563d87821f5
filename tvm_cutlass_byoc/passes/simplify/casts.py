"""Casts that change nothing go, and so do casts round ops that compute in fp32 anyway."""

from tvm import relax

from ...graph import HALVES, Graph, Node, ops, rule
from .norms import norm_like

# Kernels and `widen` compute these in fp32 whatever their operands' type.
_WIDE_INSIDE = ("nn.softmax", "nn.avg_pool2d", "mean", "sum", *ops.SEVERAL_STEPS, *ops.NORMS)
# Layers that divide by the same one of these share their kernels.
_DIVISORS = (8, 64, 512)
# Each type, and those that hold all its values.
_HELD_BY = {
    "bool": ("int32", "int64", *HALVES, "float32", "float64"),
    "int32": ("int64",),
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}


def unwidened(node: Node) -> Node | None:
    """`x`, if `node` is a 16-bit `x` cast to fp32."""
    is_widening = node.op == "astype" and node.dtype == "float32" and node.args[0].dtype in HALVES
    return node.args[0] if is_widening else None


@rule("astype")
def simplify_cast(graph: Graph, node: Node) -> Node | None:
    """astype(astype(x, wider))  ->  astype(x), and astype(view(x))  ->  view(astype(x))"""
    x = node.args[0]
    if x.dtype == node.dtype:
        return x
    if x.op == "astype" and x.dtype in _HELD_BY.get(x.args[0].dtype, ()):
        return graph.cast(x.args[0], node.dtype)
    if x.op in ops.VIEWS and not _is_packed(x) and not _is_packed(node):
        return graph.rebuild(x, [graph.cast(x.args[0], node.dtype), *x.args[1:]])
    source = unwidened(x.args[0]) if x.op == "strided_slice" else None
    if source is not None and source.dtype == node.dtype:
        return graph.rebuild(x, [source, *x.args[1:]])
    return None


@rule("astype")
def drop_casts_round_op(graph: Graph, node: Node) -> Node | None:
    """half(softmax(float(x)))  ->  softmax(x), and so for activations and norms"""
    wide = node.args[0]
    if wide.op not in _WIDE_INSIDE or graph.is_shared(wide):
        return None
    x = unwidened(wide.args[0])
    if x is None or x.dtype != node.dtype:
        return None
    return graph.rebuild(wide, [x, *(graph.cast(arg, x.dtype) for arg in wide.args[1:])])


@rule("astype")
def narrow_before_selecting(graph: Graph, node: Node) -> Node | None:
    """half(concat(a, b))  ->  concat(half(a), half(b)), and so for a maximum or a minimum

    Rounding keeps the order of values, and their producers then store half the bytes.
    """
    wide = node.args[0]
    if node.dtype not in HALVES or wide.dtype != "float32" or graph.is_shared(wide):
        return None
    if wide.op == "concat":
        parts = [graph.cast(part, node.dtype) for part in wide.args[0].args]
        return graph.call(relax.op.concat, parts, axis=wide.attrs.axis)
    if wide.op in ("max", "min") and not graph.is_shared(wide.args[0]):
        return graph.rebuild(wide, [graph.cast(wide.args[0], node.dtype)])
    return None


@rule(*ops.NORMS)
def narrow_residual(graph: Graph, node: Node) -> Node | None:
    """norm(float(x) + norm(...))  ->  float(norm(x + half(norm(...))))

    Mixed-precision tools leave the residual stream in fp32 only because norms give fp32. A norm's
    output is small, so adding it to a 16-bit value is as safe in 16 bits.
    """
    total = node.args[0]
    if total.op != "add" or graph.is_shared(total):
        return None
    for branch, residual in ops.either_order(total):
        x = unwidened(branch)
        if x is not None and ops.uncast(residual).op in ops.NORMS:
            narrow = graph.call(relax.op.add, x, graph.cast(residual, x.dtype))
            weights = [graph.cast(arg, x.dtype) for arg in node.args[1:]]
            return graph.cast(graph.rebuild(node, [narrow, *weights]), node.dtype)
    return None


@rule("astype")
def narrow_product(graph: Graph, node: Node) -> Node | None:
    """half(matmul(a, b, out_dtype="float32"))  ->  matmul(a, b), which sums in fp32 too"""
    wide = node.args[0]
    if wide.op != "matmul" or wide.dtype != "float32" or graph.is_shared(wide):
        return None
    is_narrow = node.dtype in HALVES and all(arg.dtype == node.dtype for arg in wide.args)
    return graph.call(relax.op.matmul, *wide.args) if is_narrow else None


@rule("astype")
def narrow_rows(graph: Graph, node: Node) -> Node | None:
    """half(norm(x, epsilon))  ->  norm(half(x / n), epsilon / n^2), for a sum of n 16-bit terms

    Mixed-precision tools keep a pre-norm model's residual in fp32. Its mean over the terms cannot
    overflow, and a norm of that can be folded into the dense layers after it.
    """
    norm = node.args[0]
    if norm.op not in ops.NORMS or (node.dtype, norm.dtype) != ("float16", "float32"):
        return None
    count = _count_of_narrow_terms(norm.args[0])
    if graph.is_shared(norm) or not count or not all(x.is_fixed for x in norm.args[1:]):
        return None
    divisor = next(each for each in _DIVISORS if count <= each)
    mean = graph.times(norm.args[0], 1 / divisor)
    operands = [graph.cast(each, "float16") for each in (mean, *norm.args[1:])]
    return norm_like(graph, norm, operands, epsilon=norm.attrs.epsilon / divisor**2)


def _count_of_narrow_terms(total: Node) -> int:
    """0 unless each term is a float16 value or an embedding, and one at least is the former."""
    pending, terms = [total], list[Node]()
    while pending and len(terms) + len(pending) <= _DIVISORS[-1]:
        node = ops.under(pending.pop(), "reshape")
        if node.op == "add" and not node.is_fixed:
            pending += node.args
        else:
            terms.append(node)
    narrow = [x for x in terms if (source := unwidened(x)) and source.dtype == "float16"]
    stored = [x for x in terms if x not in narrow and ops.under(x, "take").is_fixed]
    return len(terms) if narrow and not pending and len(narrow + stored) == len(terms) else 0


def _is_packed(node: Node) -> bool:
    return node.dtype.startswith(("float4", "float6", "int4", "uint4"))


RULES = (drop_casts_round_op, narrow_before_selecting, narrow_residual)
# The late rules read a dense layer with its epilogue, so its reshapes must have moved.
LATE_RULES = (narrow_product, *RULES, narrow_rows)
