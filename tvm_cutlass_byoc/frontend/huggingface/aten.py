"""PyTorch ops that TVM's importer lacks, gets wrong, or spells with needless work.

A converter takes a `Site` and then the op's own arguments, and serves all its overloads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tvm
from tvm import relax
from tvm.relax import Expr, op

_SWAP_HEADS = [0, 2, 1, 3]
_TO_THE_END = 2**62  # PyTorch ends an open slice at the largest integer.


@dataclass(frozen=True)
class Site:
    """Where an op is converted, and the type that PyTorch gives its result."""

    builder: relax.BlockBuilder
    result: relax.TensorType

    @property
    def shape(self) -> relax.ShapeExpr:
        return self.result.shape

    @property
    def dtype(self) -> str:
        return str(self.result.dtype)

    def tensor(self, value: Any, dtype: str | None = None) -> Expr:
        """A tensor, a size or a number as a tensor of `dtype`, by default the result's."""
        dtype = dtype or self.dtype
        if not isinstance(value, Expr):
            return relax.const(np.asarray(value), dtype)
        if tvm.ir.is_prim_expr(value):
            value = self.builder.emit(op.reshape(op.arange(value, value + 1, 1, "int64"), []))
        return value if value.ty.dtype == dtype else self.builder.emit(op.astype(value, dtype))


Converter = Callable[..., Expr]


def size_power(base: Any, exponent: int) -> Any:
    return math.prod([base] * exponent)


def _same(site: Site, x: Expr, *_: Any, **__: Any) -> Expr:
    return site.tensor(x)


def _reshape(site: Site, x: Expr, *_: Any) -> Expr:
    if x.ty.dtype != site.dtype:
        raise ValueError("it reinterprets bits")
    return op.reshape(x, site.shape)


def _expand(site: Site, x: Expr, *_: Any, **__: Any) -> Expr:
    return op.broadcast_to(x, site.shape)


def _fill(value_of: Callable[..., Any]) -> Converter:
    def convert(site: Site, *args: Any, **_: Any) -> Expr:
        return op.broadcast_to(site.tensor(value_of(*args)), site.shape)

    return convert


def _arange(site: Site, *bounds: Any, **_: Any) -> Expr:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return op.arange(start, end, step, site.dtype)


def _elementwise(function: Callable[..., Expr]) -> Converter:
    return lambda site, *args: function(*map(site.tensor, args))


def _with_alpha(function: Callable[[Expr, Expr], Expr]) -> Converter:
    def convert(site: Site, a: Any, b: Any, alpha: float = 1) -> Expr:
        b = site.tensor(b) if alpha == 1 else op.multiply(site.tensor(b), site.tensor(alpha))
        return function(site.tensor(a), b)

    return convert


def _rsub(site: Site, a: Any, b: Any, alpha: float = 1) -> Expr:
    return _with_alpha(op.subtract)(site, b, a, alpha)


def _multiply(site: Site, a: Any, b: Any) -> Expr:
    return (op.logical_and if site.dtype == "bool" else op.multiply)(site.tensor(a), site.tensor(b))


def _divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Expr:
    a, b = site.tensor(a), site.tensor(b)
    if rounding_mode == "floor":
        return op.floor_divide(a, b)
    return op.trunc(op.divide(a, b)) if rounding_mode and "float" in site.dtype else op.divide(a, b)


def _comparison(function: Callable[[Expr, Expr], Expr]) -> Converter:
    def sample(value: Any) -> Any:
        if not isinstance(value, Expr) or tvm.ir.is_prim_expr(value):
            return 0 if isinstance(value, Expr) else value
        return torch.empty([1] * min(value.ty.ndim, 1), dtype=getattr(torch, str(value.ty.dtype)))

    def convert(site: Site, a: Any, b: Any) -> Expr:
        dtype = str(torch.result_type(sample(a), sample(b))).removeprefix("torch.")
        return function(site.tensor(a, dtype), site.tensor(b, dtype))

    return convert


def _where(site: Site, condition: Expr, if_true: Any, if_false: Any) -> Expr:
    return op.where(site.tensor(condition, "bool"), site.tensor(if_true), site.tensor(if_false))


def _slice(
    site: Site, x: Expr, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Expr:
    length = x.ty.shape.values[dim]

    def bound(index: Any, default: Any) -> Any:
        if index is None or (isinstance(index, int) and index >= _TO_THE_END):
            return default
        if isinstance(index, int) and isinstance(length, tvm.tirx.IntImm):
            return slice(index, None).indices(length.value)[0]
        return length + index if isinstance(index, int) and index < 0 else index

    # The caller compares the length with PyTorch's, which shows that the slice is within bounds.
    bounds = [bound(start, 0)], [bound(end, length)], [step]
    return op.strided_slice(x, [dim % x.ty.ndim], *bounds, assume_inbound=True)


def _select(site: Site, x: Expr, dim: int, index: Any) -> Expr:
    index = x.ty.shape.values[dim] + index if isinstance(index, int) and index < 0 else index
    row = op.strided_slice(x, [dim % x.ty.ndim], [index], [index + 1], assume_inbound=True)
    return op.reshape(row, site.shape)


def _cumsum(site: Site, x: Expr, dim: int, dtype: Any = None) -> Expr:
    """Counts of tokens are a masked sum: one small kernel, where TVM's scan takes several."""
    x = site.tensor(x)
    if dim % x.ty.ndim != x.ty.ndim - 1 or "int" not in site.dtype:
        return op.cumsum(x, dim)
    positions = site.builder.emit(op.arange(0, site.shape.values[-1], 1, "int64"))
    is_earlier = op.less_equal(positions, op.expand_dims(positions, 1))
    return op.sum(op.where(is_earlier, op.expand_dims(x, -2), site.tensor(0)), axis=-1)


def _linear(site: Site, x: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    return op.linear(x, weight, bias)


def _addmm(site: Site, bias: Expr, a: Expr, b: Expr, beta: float = 1, alpha: float = 1) -> Expr:
    product = op.multiply(op.matmul(a, b), site.tensor(alpha))
    return op.add(product, op.multiply(bias, site.tensor(beta))) if beta else product


def _conv2d(
    site: Site,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Expr:
    result = op.nn.conv2d(x, weight, stride, padding, dilation, groups)
    return result if bias is None else op.add(result, op.reshape(bias, [-1, 1, 1]))


def _attention(
    site: Site,
    q: Expr,
    k: Expr,
    v: Expr,
    attn_mask: Expr | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Expr:
    bias = attn_mask
    if bias is not None:
        if bias.ty.dtype == "bool":
            bias = site.builder.emit(_where(site, bias, 0, -math.inf))
        shape = [*[1] * (4 - bias.ty.ndim), *bias.ty.shape.values]
        bias = op.broadcast_to(bias, [*shape[:3], k.ty.shape.values[2]])
    result = op.nn.attention(
        *(op.permute_dims(x, _SWAP_HEADS) for x in (q, k, v)),
        bias,
        scale=None if scale is None else tvm.tirx.FloatImm("float32", scale),
        causal_mask="TopLeft" if is_causal else None,
    )
    return op.permute_dims(result, _SWAP_HEADS)


_COPIES = ("alias", "clone", "contiguous", "detach", "dropout", "lift_fresh_copy")
_CASTS = ("to", "_to_copy", "type_as")
_RESHAPES = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")

CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_COPIES + _CASTS, _same),
    **dict.fromkeys((*_RESHAPES, "view_as", "reshape_as"), _reshape),
    **dict.fromkeys(("expand", "expand_as"), _expand),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), _fill(lambda *_: 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _fill(lambda *_: 1)),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), _fill(lambda *a: a[-1])),
    **dict.fromkeys(("matmul", "mm", "bmm"), _elementwise(op.matmul)),
    "arange": _arange,
    "add": _with_alpha(op.add),
    "sub": _with_alpha(op.subtract),
    "rsub": _rsub,
    "mul": _multiply,
    "div": _divide,
    "pow": _elementwise(op.power),
    "__and__": _elementwise(op.bitwise_and),
    "__or__": _elementwise(op.bitwise_or),
    "eq": _comparison(op.equal),
    "ne": _comparison(op.not_equal),
    "lt": _comparison(op.less),
    "le": _comparison(op.less_equal),
    "gt": _comparison(op.greater),
    "ge": _comparison(op.greater_equal),
    "where": _where,
    "masked_fill": lambda site, x, mask, value: _where(site, mask, value, x),
    "slice": _slice,
    "select": _select,
    "cumsum": _cumsum,
    "embedding": lambda site, table, ids, *_: op.take(table, ids, axis=0),
    "softmax": lambda site, x, dim, dtype=None: op.nn.softmax(site.tensor(x), dim),
    "linear": _linear,
    "addmm": _addmm,
    "conv2d": _conv2d,
    "scaled_dot_product_attention": _attention,
}
