"""The table from Relay op to Relax."""

import functools

from ...workloads.elementwise import OPS
from ..tracing import elementwise, functions, indexing, layers, layout, resizing, scatter
from ..tracing.dimensions import Dim, product
from ..tracing.einsum import einsum
from ..tracing.elementwise import apply, cast, clip, fill, where
from ..tracing.source import Converter, SourceOp, ignoring_node
from ..tracing.values import Value, constant, is_float, known, scalar, sizes
from . import images, shapes

_REDUCTIONS = {op: op for op in ("sum", "mean", "max", "min", "prod")} | {
    "all": "min",
    "any": "max",
}


def _round(node: SourceOp, x: Value) -> Value:
    """Relay rounds halves away from zero, and Relax to even."""
    if not is_float(x.dtype):
        return x
    whole = apply("trunc", x)
    is_far = apply("greater_equal", apply("abs", apply("subtract", x, whole)), 0.5)
    return where(is_far, apply("add", whole, apply("sign", x)), whole)


def _clip(node: SourceOp, x: Value) -> Value:
    low, high = (elementwise.saturated(node.attrs.real(key), x.dtype) for key in ("a_min", "a_max"))
    return clip(x, low, high)


def _matmul(transposes_b: int, node: SourceOp, a: Value, b: Value) -> Value:
    a = layout.swap_last_axes(a) if node.attrs.integer("transpose_a", 0) else a
    b = layout.swap_last_axes(b) if node.attrs.integer("transpose_b", transposes_b) else b
    return layers.matmul(a, b, node.attrs.text("out_dtype") or None)


def _layer_norm(node: SourceOp, x: Value, gain: Value, bias: Value) -> Value:
    """Relay normalises along one axis, which need not be the last."""
    get = node.attrs.integer
    x = layout.swap_axes(x, get("axis"), -1)
    affine = (gain if get("scale") else None, bias if get("center") else None)
    y = layers.layer_norm(x, *affine, -1, node.attrs.real("epsilon"))
    return layout.swap_axes(y, get("axis"), -1)


def _batch_norm(node: SourceOp, x: Value, gain: Value, bias: Value, *moments: Value) -> list[Value]:
    get = node.attrs.integer
    affine = (gain if get("scale") else None, bias if get("center") else None)
    y = layers.batch_norm(x, (*affine, *moments), get("axis"), node.attrs.real("epsilon"))
    return [y, *moments]


def _per_channel(node: SourceOp, vector: Value, x: Value) -> Value:
    return layers.along_axis(vector, x, node.attrs.integer("axis"))


def _softmax(op: str, node: SourceOp, x: Value) -> Value:
    return layers.softmax(op, x, node.attrs.integer("axis"))


def _reduce(op: str, node: SourceOp, x: Value) -> Value:
    return layers.reduce(op, x, shapes.reduced_axes(node, x), bool(node.attrs.integer("keepdims")))


def _variance(node: SourceOp, x: Value, mean: Value) -> Value:
    axes, get = shapes.reduced_axes(node, x), node.attrs.integer
    return layers.variance(x, mean, axes, bool(get("keepdims")), get("unbiased", 0))


def _arg_reduce(op: str, node: SourceOp, x: Value) -> Value:
    axes, get = shapes.reduced_axes(node, x), node.attrs.integer
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    rows = layout.reshape(layout.transpose(x, kept + axes), [*(x.shape[axis] for axis in kept), -1])
    index = layers.arg_reduce(op, rows, -1, False, bool(get("select_last_index", 0)))
    return cast(layout.expand_dims(index, axes if get("keepdims") else []), "int32")


def _flat_unless_axis(node: SourceOp, x: Value) -> tuple[Value, int]:
    axis = node.attrs.boxed("axis")
    return (layout.reshape(x, [-1]), 0) if axis is None else (x, axis)


def _cumsum(node: SourceOp, x: Value) -> Value:
    x, axis = _flat_unless_axis(node, cast(x, node.attrs.text("dtype") or x.dtype))
    return layers.cumsum(x, axis, bool(node.attrs.boxed("exclusive")))


def _take(node: SourceOp, x: Value, indices: Value) -> Value:
    if node.attrs.boxed("batch_dims"):
        raise ValueError("batch_dims is not supported")
    x, axis = _flat_unless_axis(node, x)
    mode = node.attrs.one_of("mode", "clip", "wrap", "fast")
    return indexing.take(x, indices, axis, "wrap" if mode == "wrap" else "clip")


def _scatter_elements(node: SourceOp, x: Value, indices: Value, updates: Value) -> Value:
    node.attrs.one_of("reduction", "update")
    return scatter.scatter_elements(x, indices, updates, node.attrs.boxed("axis"))


def _one_hot(
    node: SourceOp, indices: Value, on: Value, off: Value, depth: Value | None = None
) -> Value:
    count = scalar(depth) if depth else node.attrs.integer("depth")
    values = (cast(value, node.attrs.text("dtype")) for value in (on, off))
    return indexing.one_hot(indices, count, node.attrs.integer("axis"), *values)


def _pad(node: SourceOp, x: Value, value: Value | None = None) -> Value:
    mode = node.attrs.one_of("pad_mode", "constant", "edge", "reflect")
    value = value or constant(node.attrs.real("pad_value"), x.dtype)
    for axis, widths in enumerate(node.attrs.boxed("pad_width")):
        x = resizing.pad(x, axis, widths, mode, cast(value, x.dtype))
    return x


def _full(node: SourceOp, value: Value, shape: Value | None = None) -> Value:
    dims: list[Dim] = known(shape) if shape else node.attrs.boxed("shape")
    return fill(dims, cast(value, node.attrs.text("dtype") or value.dtype))


CONVERTERS: dict[str, Converter] = {
    # Structure
    "relay.Tuple": lambda node, *fields: list(fields),
    "relay.TupleGetItem": lambda node, fields: fields[node.attrs.integer("index")],
    "relay.Let": lambda node, value, body: body,
    **dict.fromkeys(
        ("copy", "annotation.stop_fusion", "annotation.cast_hint", "on_device", "device_copy"),
        lambda node, x: x,
    ),
    "nn.dropout": lambda node, x: [x, fill(x.shape, constant(1, x.dtype))],
    # Elementwise: Relax kept Relay's names.
    **{op: ignoring_node(apply, op) for op in OPS if not op.startswith("nn.")},
    **{f"fast_{op}": ignoring_node(apply, op) for op in ("exp", "erf", "tanh")},
    "trunc_divide": lambda node, a, b: apply("trunc", apply("divide", a, b)),
    "trunc_mod": ignoring_node(apply, "mod"),
    "log2": lambda node, x: functions.logarithm(x, 2),
    "log10": lambda node, x: functions.logarithm(x, 10),
    "round": _round,
    "clip": _clip,
    "where": ignoring_node(where),
    "cast": lambda node, x: cast(x, node.attrs.text("dtype")),
    "cast_like": lambda node, x, like: cast(x, like.dtype),
    # Layers
    "nn.dense": functools.partial(_matmul, 1),
    "nn.matmul": functools.partial(_matmul, 0),
    "nn.batch_matmul": functools.partial(_matmul, 1),
    "einsum": lambda node, operands: einsum(node.attrs.text("equation"), operands),
    **images.CONVERTERS,
    "nn.bias_add": lambda node, x, bias: apply("add", x, _per_channel(node, bias, x)),
    "nn.layer_norm": _layer_norm,
    "nn.batch_norm": _batch_norm,
    "nn.softmax": functools.partial(_softmax, "softmax"),
    "nn.fast_softmax": functools.partial(_softmax, "softmax"),
    "nn.log_softmax": functools.partial(_softmax, "log_softmax"),
    "nn.relu": lambda node, x: layers.activation("relu", x),
    "nn.leaky_relu": lambda node, x: layers.activation(
        "leakyrelu", x, alpha=node.attrs.real("alpha")
    ),
    "nn.prelu": lambda node, x, slope: functions.prelu(x, _per_channel(node, slope, x)),
    # Reductions
    **{name: functools.partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    "variance": _variance,
    "argmax": functools.partial(_arg_reduce, "argmax"),
    "argmin": functools.partial(_arg_reduce, "argmin"),
    "cumsum": _cumsum,
    # Sizes and fills. A dyn op takes as an operand what the static one has as an attribute.
    "shape_of": lambda node, x: sizes(x.shape, node.attrs.text("dtype")),
    "ndarray_size": lambda node, x: constant(product(x.shape), node.attrs.text("dtype")),
    "arange": lambda node, start, end, step: indexing.arange_between(
        start, end, step, node.attrs.text("dtype")
    ),
    **dict.fromkeys(("full", "dyn.full"), _full),
    **dict.fromkeys(
        ("zeros", "dyn.zeros"), lambda node, *shape: _full(node, constant(0, "int32"), *shape)
    ),
    **dict.fromkeys(
        ("ones", "dyn.ones"), lambda node, *shape: _full(node, constant(1, "int32"), *shape)
    ),
    "full_like": lambda node, x, value: fill(x.shape, cast(value, x.dtype)),
    "zeros_like": lambda node, x: fill(x.shape, constant(0, x.dtype)),
    "ones_like": lambda node, x: fill(x.shape, constant(1, x.dtype)),
    # Layout
    "reshape": lambda node, x: shapes.reshape(node, x, node.attrs.boxed("newshape")),
    "dyn.reshape": lambda node, x, shape: shapes.reshape(node, x, known(shape)),
    "contrib_reverse_reshape": shapes.reverse_reshape,
    "reshape_like": shapes.reshape_like,
    "nn.batch_flatten": lambda node, x: layout.flatten(x, 1),
    "expand_dims": lambda node, x: shapes.expand_dims(node, x, node.attrs.integer("axis")),
    "dyn.expand_dims": lambda node, x, axis: shapes.expand_dims(node, x, scalar(axis)),
    "squeeze": lambda node, x: layout.squeeze(x, node.attrs.boxed("axis")),
    "dyn.squeeze": lambda node, x, axes: layout.squeeze(x, known(axes)),
    "transpose": lambda node, x: layout.transpose(x, node.attrs.boxed("axes")),
    "broadcast_to": lambda node, x: layout.broadcast_to(x, node.attrs.boxed("shape")),
    "dyn.broadcast_to": lambda node, x, shape: layout.broadcast_to(x, known(shape)),
    "broadcast_to_like": lambda node, x, like: layout.broadcast_to(x, like.shape),
    "tile": lambda node, x: layout.tile(x, node.attrs.boxed("reps")),
    "dyn.tile": lambda node, x, repeats: layout.tile(x, known(repeats)),
    "repeat": lambda node, x: layout.repeat(x, *map(node.attrs.boxed, ("repeats", "axis"))),
    "reverse": lambda node, x: layout.flip(x, node.attrs.boxed("axis")),
    "concatenate": lambda node, parts: layout.concat(parts, node.attrs.integer("axis")),
    "stack": lambda node, parts: layout.stack(parts, node.attrs.boxed("axis")),
    "nn.pad": _pad,
    "split": shapes.split,
    "strided_slice": lambda node, x: shapes.strided_slice(
        node, x, *(node.attrs.boxed(key) or () for key in ("begin", "end", "strides"))
    ),
    "dyn.strided_slice": lambda node, x, *bounds: shapes.strided_slice(
        node, x, *map(known, bounds)
    ),
    "slice_like": shapes.slice_like,
    # Indexing
    "take": _take,
    "gather": lambda node, x, indices: indexing.gather_elements(
        x, indices, node.attrs.boxed("axis")
    ),
    "gather_nd": lambda node, x, indices: indexing.gather_nd(
        x, indexing.unstack(indices, 0), node.attrs.boxed("batch_dims") or 0
    ),
    "adv_index": lambda node, operands: indexing.gather_nd(operands[0], operands[1:], 0),
    **dict.fromkeys(("scatter", "scatter_elements"), _scatter_elements),
    **dict.fromkeys(("one_hot", "dyn.one_hot"), _one_hot),
    "trilu": lambda node, x, k: indexing.triangle(x, scalar(k), bool(node.attrs.integer("upper"))),
}
