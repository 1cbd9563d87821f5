"""Groups of Relax's ops, and questions about a node."""

from collections.abc import Sequence

from ..workloads.elementwise import OPS
from . import sizes
from .node import Node

ELEMENTWISE = (*OPS, "astype")
_ONE_STEP = ("divide", "round", "floor", "ceil", "sqrt", "exp", "log", "sin", "cos")
# TVM spells these in steps that overflow 16 bits, or has no 16-bit spelling on some target.
SEVERAL_STEPS = tuple(
    name for name, op in OPS.items() if not (op.takes_integers or name in _ONE_STEP)
)
VIEWS = ("reshape", "permute_dims")
NORMS = ("nn.layer_norm", "nn.rms_norm")
ATTENTIONS = ("nn.attention", "nn.attention_bias")
VAR_LEN_ATTENTION = "nn.attention_var_len"
POOLS = {"nn.max_pool2d": "max", "nn.avg_pool2d": "mean"}
SLIDING_OPS = ("nn.conv2d", *POOLS)
SIDES = {3: "W", 4: "HW", 5: "DHW"}  # An image's spatial axes, by its rank.
PLAIN_REDUCTIONS = ("sum", "mean", "max", "min")
REDUCTIONS = ("sum", "mean", "variance", "std", "prod", "cumsum", "cumprod")


def axes_of(permute: Node) -> list[int]:
    axes = permute.attrs.axes
    if axes is None:
        return list(reversed(range(permute.rank)))
    return [int(axis) % permute.rank for axis in axes]


def is_permute(node: Node, axes: Sequence[int]) -> bool:
    return node.op == "permute_dims" and axes_of(node) == list(axes)


def transposition(rank: int) -> list[int]:
    """The axes of the permute that swaps the last two."""
    return [*range(rank - 2), rank - 1, rank - 2]


def is_last_axis(axes: list[int] | None, rank: int) -> bool:
    return rank > 0 and [int(axis) % rank for axis in axes or range(rank)] == [rank - 1]


def is_per_column(vector: Node, node: Node) -> bool:
    return vector.rank > 0 and vector.shape == sizes.pad(node.shape[-1:], vector.rank)


def window_of(attention: Node) -> int | None:
    """How many keys a query sees, its own the last, if Relax's `window_size` says that.

    TVM's references and its kernels agree only on causal attention with as many keys as queries.
    """
    (q, k, _, *starts), attrs = attention.args, attention.attrs
    is_square = (
        starts[0] is starts[1] if attention.op == VAR_LEN_ATTENTION else q.shape[1] == k.shape[1]
    )
    is_agreed = is_square and attrs.causal_mask is not None and attrs.window_size is not None
    return int(attrs.window_size) if is_agreed and int(attrs.window_size) > 0 else None


def is_depthwise(convolution: Node) -> bool:
    attrs, filters = convolution.attrs, convolution.args[1].shape
    count, channels = (filters[attrs.kernel_layout.index(axis)] for axis in "OI")
    return channels == 1 and count == attrs.groups > 1 and convolution.is_float


def either_order(node: Node) -> list[tuple[Node, Node]]:
    a, b = node.args
    return [(a, b), (b, a)]


def under(node: Node, *ops: str) -> Node:
    """The first operand, again and again, for as long as the op is one of `ops`."""
    while node.op in ops:
        node = node.args[0]
    return node


def is_float_cast(node: Node) -> bool:
    return node.op == "astype" and node.is_float and node.args[0].is_float


def uncast(node: Node) -> Node:
    """`node` before any casts from one float type to another."""
    while is_float_cast(node):
        node = node.args[0]
    return node


def scaled(node: Node) -> tuple[Node, float] | None:
    """`(x, factor)` if `node` is `x` times or over one number, perhaps by way of fp32."""
    if is_float_cast(node) and (wide := scaled(node.args[0])) and is_float_cast(wide[0]):
        x = wide[0].args[0]
        return (x, wide[1]) if x.dtype == node.dtype else None
    if node.op == "multiply" and node.is_float:
        for x, factor in either_order(node):
            if factor.number is not None and x.shape == node.shape:
                return x, factor.number
    if node.op == "divide" and node.is_float:
        x, divisor = node.args
        if divisor.number and x.shape == node.shape:
            return x, 1 / divisor.number
    return None
