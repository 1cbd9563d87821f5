"""The pattern table: a row for each op that a kernel is built round, and each op of our own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..graph import Node, Rule, own_ops, sizes
from ..graph.graph import Rewriter
from ..graph.ops import ATTENTIONS, NORMS, POOLS, VAR_LEN_ATTENTION, under
from ..graph.relax_ir import RESHAPES
from ..workloads import Signature, Workload
from ..workloads.dtypes import BYTES, FLOAT8
from .attention import read_attention
from .concats import read_swept
from .convolution import read_convolution, read_pool
from .matmul import read_grouped_matmul, read_matmul, read_quantized_matmul
from .operands import Operands
from .reductions import read_reduction
from .routing import read_packing, read_routing, read_top_k
from .rows import read_rotary


def _reads_by_pixel(node: Node, operands: Sequence[Node]) -> bool:
    """A window's kernel has one axis for all pixels, so an operand must vary over all or none."""
    pixels = (sizes.squeezed(under(arg, "broadcast_to").shape[:-1]) for arg in operands)
    return all(each in ((), sizes.squeezed(node.shape[:-1])) for each in pixels)


def _reads_scalars(node: Node, operands: Sequence[Node]) -> bool:
    """Attention's epilogue ends with any rounding to 8 bits, which the next GEMM reads."""
    is_rounded = any(arg.dtype in (*BYTES, *FLOAT8) for arg in node.args if arg not in operands)
    return not (is_rounded or any(sizes.squeezed(under(x, "broadcast_to").shape) for x in operands))


@dataclass(frozen=True)
class Pattern:
    # The reader takes the anchor and the region's results. An op with none is no anchor.
    read: Callable[[Operands, Node, Sequence[Node]], Workload] | None
    kind: str = ""  # "matmul" or "attention", for the passes that look for those.
    # Whether the epilogue can hold an elementwise node that reads these operands from outside it.
    epilogue_takes: Callable[[Node, Sequence[Node]], bool] | None = lambda *_: True
    has_prologue: bool = False
    expand: Rewriter | None = None  # An op of our own has this, to become plain Relax.


_MATMUL = Pattern(read_matmul, "matmul")
_ATTENTION = Pattern(read_attention, "attention", _reads_scalars)
PATTERNS = {
    "matmul": _MATMUL,
    "nn.conv2d": Pattern(read_convolution, epilogue_takes=_reads_by_pixel),
    **dict.fromkeys(POOLS, Pattern(read_pool, epilogue_takes=_reads_by_pixel)),
    **dict.fromkeys((*ATTENTIONS, VAR_LEN_ATTENTION), _ATTENTION),
    **dict.fromkeys(NORMS, Pattern(read_reduction, has_prologue=True)),
    # The first matmul on the same rows finds the moments.
    "moments": Pattern(None, expand=own_ops.expand_moments),
    "paired_matmul": replace(_MATMUL, expand=own_ops.expand_paired_matmul),
    "quantized_matmul": Pattern(read_quantized_matmul, expand=own_ops.expand_quantized_matmul),
    "grouped_matmul": Pattern(read_grouped_matmul, expand=own_ops.expand_grouped_matmul),
    # A grouped matmul's epilogue reads a table's row for its group.
    "by_group": Pattern(None, expand=own_ops.expand_by_group),
    "top_k": Pattern(read_top_k, epilogue_takes=None, expand=own_ops.expand_top_k),
    "routing": Pattern(read_routing, epilogue_takes=None, expand=own_ops.expand_routing),
    # It is made after partitioning, and never in a script, so it needs no expansion.
    "packing": Pattern(read_packing, epilogue_takes=None),
    "masked_attention": replace(_ATTENTION, expand=own_ops.expand_masked_attention),
    "rotary": Pattern(read_rotary, epilogue_takes=None, expand=own_ops.expand_rotary),
}


def is_anchor(op: str, kind: str | None = None) -> bool:
    pattern = PATTERNS.get(op)
    return pattern is not None and pattern.read is not None and kind in (None, pattern.kind)


def expansions() -> list[Rule]:
    """The rules that leave no op of our own."""
    rules = [Rule((op,), each.expand) for op, each in PATTERNS.items() if each.expand]
    return [*rules, Rule(("item",), own_ops.take_field)]


def read_region(
    anchor: Node | None,
    arguments: Sequence[Node],
    results: Sequence[Node],
    lows: Mapping[str, int],
    highs: Mapping[str, int],
) -> Workload:
    """What takes `arguments` to `results`. Raises Declined if no kernel can."""
    operands = Operands(arguments, results)
    buffers = tuple(map(operands.buffer, (*arguments, *results)))
    signature = Signature(buffers, operands.symbols(lows, highs))
    for symbol in range(len(signature.symbols)):
        signature.locate(symbol)
    # Outputs are contiguous, so a reshape of one changes nothing that a kernel sees.
    computed = [under(result, *RESHAPES) for result in results]
    if anchor is None:
        return replace(read_swept(operands, computed), signature=signature)
    read = PATTERNS[anchor.op].read
    assert read is not None
    return replace(read(operands, anchor, computed), signature=signature)
