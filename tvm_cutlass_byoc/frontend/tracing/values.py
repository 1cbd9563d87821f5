"""The two kinds of value that flow through a model while it is traced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  Teaches NumPy the names bfloat16 and float8_*.
import numpy as np

from ...workloads.mask import is_mask
from . import limits
from .dimensions import Dim, Shape, is_static, plain

FOLD_LIMIT = 2**18  # Larger results are computed by the graph, not stored in it.
SHAPE_LIMIT = 64  # No list of sizes, axes or bounds has more elements.
DTYPES = frozenset(
    {"bool", "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)


@dataclass(frozen=True, eq=False)
class Constant:
    """Known at import. An array of objects holds symbolic sizes.

    Only a weight has a name. Weights become parameters, and nothing folds into them but a cast,
    unless they keep their type.
    """

    array: np.ndarray
    dtype: str
    name: str | None = None
    keeps_type: bool = False
    casts: dict[str, Constant] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_type(self.shape, self.dtype)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def is_symbolic(self) -> bool:
        return self.array.dtype == object


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """Computed at run time, by the Relax op `op`, or an input of the model."""

    op: str
    operands: tuple[Value, ...]
    shape: Shape
    dtype: str
    attrs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_type(self.shape, self.dtype)


Value: TypeAlias = Constant | Tensor


def constant(data: Any, dtype: str) -> Constant:
    array = np.asarray(data)
    if array.dtype == object:
        array = np.array([plain(item) for item in array.flat], object).reshape(array.shape)
        if not is_static(*array.flat):
            return Constant(array, dtype)
    with np.errstate(all="ignore"):
        return Constant(array.astype(dtype, copy=False), dtype)


def sizes(dims: Sequence[Dim], dtype: str = "int64") -> Constant:
    return constant(np.array(dims, object), dtype)


def stored(name: str, array: np.ndarray) -> Constant:
    """An array from the model's file: a weight, unless it is a scalar, an index or a mask."""
    dtype = array.dtype.name
    # A head with one output has a bias of one element, which only its name tells from a scale.
    is_learned = array.size > 1 or name.endswith(("weight", "bias"))
    is_a_mask = array.ndim > 1 and array.size and array.flat[0] == 0 and is_mask(array)
    is_weight = is_learned and (dtype in ("int8", "uint8") or (is_float(dtype) and not is_a_mask))
    # Bytes stay bytes, for the kernels that read them so.
    return Constant(
        array, dtype, name if is_weight else None, keeps_type=is_weight and array.itemsize == 1
    )


def foldable(*values: Value) -> list[np.ndarray]:
    """The arrays of `values` if all may be computed with at import, else nothing."""
    arrays = [value.array for value in values if isinstance(value, Constant) and not value.name]
    return arrays if len(arrays) == len(values) else []


def known(value: Value) -> list[Any]:
    """The elements of a value that decides a shape."""
    if not isinstance(value, Constant):
        raise ValueError("a size or an axis depends on the data, not only on the inputs' shapes")
    limits.check("The length of a list of sizes", value.array.size, FOLD_LIMIT)
    return value.array.ravel().tolist()


def scalar(value: Value) -> Any:
    (item,) = known(value)
    return item


def made_by(value: Value, op: str) -> tuple[Value, ...]:
    """The operands of `value` if `op` made it, else nothing."""
    return value.operands if isinstance(value, Tensor) and value.op == op else ()


def common_dtype(*values: Value) -> str:
    dtypes = sorted({value.dtype for value in values})
    if len(dtypes) != 1:
        raise ValueError(f"its operands should have one type, not {' and '.join(dtypes)}")
    return dtypes[0]


def is_float(dtype: str) -> bool:
    return "float" in dtype


def _check_type(shape: Shape, dtype: str) -> None:
    limits.check("A tensor's rank", len(shape), limits.RANK)
    if dtype not in DTYPES:
        raise ValueError(f"the type {dtype} is not supported")
    if any(is_static(dim) and not 0 <= dim < 2**63 for dim in shape):
        raise ValueError(f"{shape} is not a shape")
