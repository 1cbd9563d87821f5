"""Casts that change nothing go, and so do casts round ops that compute in fp32 anyway."""

from tvm import relax

from ...graph import HALVES, Graph, Node, ops, rule

# Kernels and `widen` compute these in fp32 whatever their operands' type.
_WIDE_INSIDE = ("nn.softmax", *ops.SEVERAL_STEPS, *ops.NORMS)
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


def _is_packed(node: Node) -> bool:
    return node.dtype.startswith(("float4", "float6", "int4", "uint4"))


RULES = (drop_casts_round_op, narrow_residual)
