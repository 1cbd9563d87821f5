"""16-bit ops that are left to TVM compute in fp32, as the kernels do."""

import tvm
from tvm import relax

from ..graph import HALVES, Graph, Node, map_functions, map_regions, ops, relax_ir, rule
from ..passes.simplify.attention import SWAP_HEADS, scores_and_values, softmax_or_zeros
from . import edges

_IN_FP32 = (
    *ops.NORMS,
    *ops.REDUCTIONS,
    *ops.SEVERAL_STEPS,
    "round",  # TVM calls it hnearbyint in 16 bits, which CUDA lacks.
    *("mod", "isnan", "isinf", "isfinite", "log_add_exp", "nn.softmax", "nn.log_softmax"),
    *("nn.group_norm", "nn.instance_norm", "nn.avg_pool1d", "nn.avg_pool2d", "nn.avg_pool3d"),
    *("nn.adaptive_avg_pool1d", "nn.adaptive_avg_pool2d", "nn.adaptive_avg_pool3d", "nn.selu"),
)
_CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")


def widen(mod: tvm.IRModule) -> tvm.IRModule:
    """Make sums, softmax, norms, GELU and attention compute in fp32 outside `Codegen` functions.

    The ops of `edges` are respelled there too.
    """
    widened = {*edges.SPELLINGS, *(op for each in _RULES for op in each.ops)}

    def respell(graph: Graph) -> None:
        edges.respell(graph)
        graph.apply(_RULES)

    def widen_function(function: relax.Function) -> relax.Function:
        return map_regions(
            function,
            respell,
            skip=lambda each: "Codegen" in each.attrs,
            only=lambda value: relax_ir.op_name(value) in widened,
        )

    return map_functions(mod, widen_function)


@rule("matmul")
def sum_in_fp32(graph: Graph, node: Node) -> Node | None:
    """matmul(a, b)  ->  half(matmul(a, b, out_dtype="float32"))"""
    if node.dtype not in HALVES:
        return None
    return graph.cast(graph.call(relax.op.matmul, *node.args, out_dtype="float32"), node.dtype)


@rule(*_IN_FP32, *_CONVOLUTIONS)
def compute_in_fp32(graph: Graph, node: Node) -> Node | None:
    """softmax(x)  ->  half(softmax(float(x)))"""
    names_type = getattr(node.attrs, "dtype", None) or getattr(node.attrs, "out_dtype", None)
    if node.args[0].dtype not in HALVES or names_type:
        return None
    wide = graph.rebuild(node, [graph.cast(arg, "float32") for arg in node.args])
    return graph.cast(wide, node.dtype)


@rule(*ops.ATTENTIONS)
def expand_attention(graph: Graph, node: Node) -> Node | None:
    """attention(q, k, v, bias)  ->  two matmuls, and a softmax that gives zeros for a masked row

    TVM's own lowering sums in 16 bits, gives NaN for such a row, and loses precision under a
    causal mask.
    """
    if node.attrs.window_size is not None and not ops.window_of(node):
        return None
    dtype = "float64" if node.dtype == "float64" else "float32"
    scores, v = scores_and_values(graph, node, dtype, dtype)
    mixed = graph.call(relax.op.matmul, softmax_or_zeros(graph, scores), v)
    return graph.cast(graph.permute(mixed, SWAP_HEADS), node.dtype)


_RULES = (sum_in_fp32, compute_in_fp32, expand_attention)
