"""The table from ONNX op to Relax."""

import functools
from typing import Any

from ..tracing import elementwise, functions, indexing, layers, layout, limits, resizing, scatter
from ..tracing.dimensions import Dim, at_most, is_static, maximum, plain, product
from ..tracing.elementwise import apply, cast, clip, combined, fill, in_fp32, where, widened
from ..tracing.indexing import checked_take
from ..tracing.source import Converter, SourceOp, ignoring_node
from ..tracing.values import Value, constant, is_float, known, scalar, sizes
from . import contrib, images, qlinear, quantized
from . import layers as onnx_layers
from .reader import dtype_name

_ELEMENTWISE = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Neg": "negative",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "Not": "logical_not",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "BitwiseNot": "bitwise_not",
    **{op: op.lower() for op in ("Abs", "Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Sign", "IsNaN")},
    **{op: op.lower() for op in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{op: op.lower() for op in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    **{op: op.lower() for op in ("Floor", "Ceil", "Round")},
}
_SCATTER_REDUCTIONS = {b"none": None, b"add": "sum", b"mul": "prod", b"max": "max", b"min": "min"}


def _sum(node: SourceOp, *terms: Value) -> Value:
    """Partial sums may not fit 16 bits."""
    return (in_fp32(combined) if terms[2:] else combined)("add", *terms)


@in_fp32
def _mean(node: SourceOp, *terms: Value) -> Value:
    """Divided first, so that no partial sum is larger than the terms."""
    return combined("add", *(apply("divide", term, len(terms)) for term in terms))


def _axes(node: SourceOp, operand: Value | None) -> list[int] | None:
    """Axes were an attribute before they became an operand."""
    return known(operand) if operand else node.attrs.get("axes")


def _pow(node: SourceOp, x: Value, exponent: Value) -> Value:
    if not is_float(x.dtype) and not is_float(exponent.dtype):
        return functions.integer_power(x, cast(exponent, x.dtype))
    # An exponent of another type may not fit that of the base.
    dtype = x.dtype if exponent.dtype == x.dtype else widened(x).dtype
    dtype = dtype if is_float(dtype) else "float64"
    return cast(apply("power", cast(x, dtype), cast(exponent, dtype)), x.dtype)


def _is_inf(node: SourceOp, x: Value) -> Value:
    signs = [sign for sign in ("negative", "positive") if node.attrs.get(f"detect_{sign}", 1)]
    if len(signs) == 1:
        return apply("equal", x, float("-inf" if signs == ["negative"] else "inf"))
    return apply("isinf", x) if signs else fill(x.shape, constant(False, "bool"))


def _cast(node: SourceOp, x: Value, dtype: str) -> Value:
    return elementwise.saturating_cast(x, dtype, node.attrs.get("saturate", 1))


def _pad(
    node: SourceOp, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None
) -> Value:
    mode = node.attrs.one_of("mode", b"constant", b"reflect", b"edge", b"wrap").decode()
    widths = known(pads)
    count = len(widths) // 2
    for index, axis in enumerate(known(axes) if axes else range(count)):
        x = resizing.pad(x, axis, widths[index::count], mode, value or constant(0, x.dtype))
    return x


def _reshape(node: SourceOp, x: Value, shape: Value) -> Value:
    copies = not node.attrs.get("allowzero")
    return layout.reshape(
        x, [x.shape[axis] if copies and dim == 0 else dim for axis, dim in enumerate(known(shape))]
    )


def _slice(
    node: SourceOp,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    count = len(known(starts))
    for axis, begin, end, step in zip(
        known(axes) if axes else range(count),
        known(starts),
        known(ends),
        known(steps) if steps else [1] * count,
        strict=True,
    ):
        if step < 0 and at_most(begin, -1):  # Unlike Python, ONNX then starts at the first element.
            begin = maximum(begin, -x.shape[axis])
        x = layout.slice_axis(x, axis, begin, end, step)
    return x


def _chunks(size: Dim, length: Dim, count: int) -> list[Dim]:
    limits.check("The number of parts of a split", count, limits.NODES)
    return [length] * (count - 1) + [plain(size - length * (count - 1))]


def _split(node: SourceOp, x: Value, lengths: Value | None = None) -> tuple[Value, ...]:
    axis, count = node.attrs.get("axis", 0), node.attrs.get("num_outputs", len(node.results))
    even = _chunks(x.shape[axis], plain((x.shape[axis] + count - 1) // count), count)
    return layout.split(x, known(lengths) if lengths else node.attrs.get("split", even), axis)


def _split_to_sequence(node: SourceOp, x: Value, lengths: Value | None = None) -> list[Value]:
    axis, keeps_axis = node.attrs.get("axis", 0), node.attrs.get("keepdims", 1) or lengths
    if lengths and lengths.shape:
        return list(layout.split(x, known(lengths), axis))
    size, length = x.shape[axis], scalar(lengths) if lengths else 1
    if not is_static(size, length):
        raise ValueError("the number of parts depends on a dynamic size")
    parts = layout.split(x, _chunks(size, length, -(-size // length)), axis)
    return [part if keeps_axis else layout.squeeze(part, [axis]) for part in parts]


def _cumsum(node: SourceOp, x: Value, axis: Value) -> Value:
    turn = layout.flip if node.attrs.get("reverse") else lambda x, axis: x
    sums = layers.cumsum(turn(x, scalar(axis)), scalar(axis), node.attrs.get("exclusive", 0))
    return turn(sums, scalar(axis))


def _reduce(op: str, node: SourceOp, x: Value, axes: Value | None = None) -> Value:
    default: Any = [] if node.attrs.get("noop_with_empty_axes") else None
    return layers.reduce(op, x, _axes(node, axes) or default, node.attrs.get("keepdims", 1))


@in_fp32
def _sum_of_squares(node: SourceOp, x: Value, axes: Value | None = None) -> Value:
    return _reduce("sum", node, apply("multiply", x, x), axes)


@in_fp32
def _l2_norm(node: SourceOp, x: Value, axes: Value | None = None) -> Value:
    return apply(
        "sqrt", _sum_of_squares(node, x if is_float(x.dtype) else cast(x, "float64"), axes)
    )


def _arg_reduce(op: str, node: SourceOp, x: Value) -> Value:
    get = node.attrs.get
    return layers.arg_reduce(op, x, get("axis", 0), get("keepdims", 1), get("select_last_index", 0))


def _one_hot(node: SourceOp, indices: Value, depth: Value, values: Value) -> Value:
    count = plain(scalar(depth))
    indices = cast(indices, "int64")
    indices = where(apply("less", indices, 0), apply("add", indices, count), indices)
    off, on = indexing.unstack(values, 0)
    return indexing.one_hot(indices, count, node.attrs.get("axis", -1), on, off)


def _dropout(node: SourceOp, x: Value, ratio: Any = None, training: Value | None = None) -> tuple:
    if training and scalar(training):
        raise ValueError("the model was exported in training mode; call eval() first")
    return x, fill(x.shape, constant(True, "bool"))


def _scatter_elements(node: SourceOp, x: Value, indices: Value, updates: Value) -> Value:
    reduction = _SCATTER_REDUCTIONS[node.attrs.one_of("reduction", *_SCATTER_REDUCTIONS)]
    return scatter.scatter_elements(x, indices, updates, node.attrs.get("axis", 0), reduction)


CONVERTERS: dict[str, Converter] = {
    **onnx_layers.CONVERTERS,
    **contrib.CONVERTERS,
    **images.CONVERTERS,
    **quantized.CONVERTERS,
    **qlinear.CONVERTERS,
    **{name: ignoring_node(apply, op) for name, op in _ELEMENTWISE.items()},
    "Max": ignoring_node(combined, "maximum"),
    "Min": ignoring_node(combined, "minimum"),
    "Sum": _sum,
    "Mean": _mean,
    "Pow": _pow,
    "Mod": lambda node, a, b: apply("mod" if node.attrs.get("fmod") else "floor_mod", a, b),
    "Reciprocal": lambda node, x: apply("divide", 1, x),
    "IsInf": _is_inf,
    "Where": ignoring_node(where),
    "Clip": lambda node, x, low=None, high=None: clip(x, low, high),
    "Cast": lambda node, x: _cast(node, x, dtype_name(node.attrs["to"])),
    "CastLike": lambda node, x, like: _cast(node, x, like.dtype),
    "Identity": lambda node, x: x,
    "Dropout": _dropout,
    # Shapes
    "Shape": lambda node, x: sizes(x.shape[node.attrs.get("start") : node.attrs.get("end")]),
    "Size": lambda node, x: constant(product(x.shape), "int64"),
    "Range": lambda node, start, end, step: indexing.arange_between(start, end, step, start.dtype),
    "ConstantOfShape": lambda node, shape: fill(
        known(shape), node.attrs.get("value", constant(0, "float32"))
    ),
    # Layout
    "Reshape": _reshape,
    "Flatten": lambda node, x: layout.flatten(x, node.attrs.get("axis", 1)),
    "Squeeze": lambda node, x, axes=None: layout.squeeze(x, _axes(node, axes)),
    "Unsqueeze": lambda node, x, axes=None: layout.expand_dims(x, _axes(node, axes) or []),
    "Transpose": lambda node, x: layout.transpose(x, node.attrs.get("perm")),
    "Expand": lambda node, x, shape: layout.broadcast_to(x, known(shape)),
    "Tile": lambda node, x, repeats: layout.tile(x, known(repeats)),
    "Concat": lambda node, *parts: layout.concat(parts, node.attrs["axis"]),
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceConstruct": lambda node, *items: list(items),
    "SequenceAt": lambda node, items, index: items[scalar(index)],
    # Indexing
    "Gather": lambda node, x, indices: checked_take(x, indices, node.attrs.get("axis", 0), "wrap"),
    "GatherElements": lambda node, x, indices: indexing.gather_elements(
        x, indices, node.attrs.get("axis", 0)
    ),
    "GatherND": lambda node, x, indices: indexing.gather_nd(
        x, indexing.unstack(indices, -1), node.attrs.get("batch_dims", 0)
    ),
    "ScatterElements": _scatter_elements,
    "OneHot": _one_hot,
    "Trilu": lambda node, x, diagonal=None: indexing.triangle(
        x, scalar(diagonal) if diagonal else 0, node.attrs.get("upper", 1)
    ),
    # Reductions
    **{
        f"Reduce{op.title()}": functools.partial(_reduce, op)
        for op in ("sum", "mean", "max", "min", "prod")
    },
    "ReduceL1": lambda node, x, axes=None: _reduce("sum", node, apply("abs", x), axes),
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL2": _l2_norm,
    "ArgMax": functools.partial(_arg_reduce, "argmax"),
    "ArgMin": functools.partial(_arg_reduce, "argmin"),
    "CumSum": _cumsum,
}
