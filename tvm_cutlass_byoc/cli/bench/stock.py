"""A static model as TVM builds it with no CUTLASS, at the precision that our kernels have."""

from pathlib import Path

import tvm
from tvm.relax import op

from ...backend import library, widening
from ...backend.patches import import_tensor_cores
from ...graph import HALVES, Graph, Node, map_functions, map_regions, ops, rule
from ...passes.lifting import with_weights_lifted
from ...passes.simplify.attention import SWAP_HEADS, scores_and_values
from ...passes.simplify.order import rewrite


def build_stock(mod: tvm.IRModule, sm: int, path: Path) -> None:
    """With TVM's default pipeline, and so DLight's schedules. Work on weights runs at load."""
    import_tensor_cores()
    mod = with_weights_lifted(with_wide_sums(mod))
    library.export(library.build_executable(mod, sm, stock=True), path)


def with_wide_sums(mod: tvm.IRModule) -> tvm.IRModule:
    """Products keep their 16-bit operands, so that tensor cores can run them, and sum in fp32."""
    rules = (widening.sum_in_fp32, _attention)
    return map_functions(
        rewrite(mod), lambda each: map_regions(each, lambda graph: graph.apply(rules))
    )


@rule(*ops.ATTENTIONS)
def _attention(graph: Graph, node: Node) -> Node | None:
    """TVM lowers attention to one function with several sums, which no scheduler does well."""
    if node.attrs.window_size is not None:
        return None
    wide = "float32" if node.dtype in HALVES else node.dtype
    scores, values = scores_and_values(graph, node, node.dtype, wide)
    weights = graph.cast(graph.call(op.nn.softmax, scores), node.dtype)
    mixed = graph.call(op.matmul, weights, values, out_dtype=wide)
    return graph.permute(graph.cast(mixed, node.dtype), SWAP_HEADS)
