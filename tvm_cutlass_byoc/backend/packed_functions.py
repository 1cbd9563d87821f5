"""The packed functions of a TVM that was built with CUTLASS, each read as a workload.

A call's tensors must have the types and shapes of its row of the table. Its workspace goes unused.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import CutlassError
from ..workloads import (
    BlockScaledGemm,
    Buffer,
    Gemm,
    GroupedGemm,
    Signature,
    Size,
    Source,
    Step,
    Symbol,
    Tree,
    View,
)
from ..workloads.block_scaled import BLOCK
from ..workloads.dtypes import HALVES
from ..workloads.sizes import ONE, product

Views = Mapping[str, View]
_E4M3, _E5M2 = "float8_e4m3fn", "float8_e5m2"
_PAIRS = {"e5m2_e5m2": (_E5M2, _E5M2), "e5m2_e4m3": (_E5M2, _E4M3), "e4m3_e4m3": (_E4M3, _E4M3)}
_ROWS = "..."  # The leading axes of the first argument.
DYNAMIC_AXES = (_ROWS, "m", "batch")  # Activations vary along these, and weights along no axis.


class Tensor(NamedTuple):
    """An argument's type. A size is None where it is known only at run time."""

    shape: tuple[int | None, ...]
    dtype: str


class Parameter(NamedTuple):
    name: str
    axes: tuple[str, ...] | None = None  # None for an integer, which must be BLOCK.
    dtypes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PackedFunction:
    parameters: tuple[Parameter, ...]
    read: Callable[[Views], Gemm]


def _plain(views: Views) -> Gemm:
    x, weight, out = (views[name].as_rows() for name in ("x", "weight", "out"))
    return Gemm(Signature(()), (out,), x, weight, _epilogue(views, out))


def _grouped(views: Views) -> Gemm:
    weight = views["weight"].with_unit_axis(0)
    if weight.shape[1].coefficient == 0:
        raise CutlassError("weight has no groups")
    if len({views[name].dtype for name in ("x", "weight", "out")}) > 1 and "alpha" not in views:
        raise CutlassError("x, weight and out must have one dtype")
    x, out = (
        views[name].broadcast((*weight.shape[:2], *views[name].shape)) for name in ("x", "out")
    )
    ends = views["indptr"].as_rows()
    return GroupedGemm(Signature(()), (out,), x, weight, _epilogue(views, out), ends=ends)


def _block_scaled(views: Views) -> Gemm:
    a, b, scales_a, scales_b, out = views.values()
    if len(b.shape) == 2:
        scales_a = scales_a.reshape((scales_a.shape[0], product(scales_a.shape[1:])))
        a, b, scales_a, scales_b, out = (x.as_rows() for x in (a, b, scales_a, scales_b, out))
    else:
        a, b, scales_a, scales_b, out = (x.with_unit_axis(0) for x in views.values())
    n, k = b.shape[2:]
    if n.symbols or k.symbols or k.coefficient % BLOCK or not k.coefficient:
        raise CutlassError(f"n and k must be static, and k a positive multiple of {BLOCK}")
    blocks = -(-n.coefficient // BLOCK), k.coefficient // BLOCK
    if scales_b.shape[2:] != tuple(map(Size, blocks)):
        raise CutlassError(f"scales_b must end in the shape {blocks}, for the blocks of b")
    by_row = scales_a.permute((0, 1, 3, 2))
    return BlockScaledGemm(
        Signature(()), (out,), a, b, _epilogue(views, out), a_scales=by_row, b_scales=scales_b
    )


def _epilogue(views: Views, out: View) -> Tree:
    """The product, times any `alpha`."""
    steps = [Step("anchor", "float32")]
    if "alpha" not in views:
        return Tree(tuple(steps), (), (0,))
    if views["alpha"].shape != (ONE,):
        raise CutlassError("alpha must hold one number")
    steps += [Step("source", "float32"), Step("multiply", "float32", (0, 1))]
    return Tree(tuple(steps), (Source(views["alpha"].broadcast(out.shape)),), (2,))


def _tensor(name: str, axes: str, *dtypes: str) -> Parameter:
    return Parameter(name, tuple(axes.split()), dtypes)


_WORKSPACE, _ALPHA = _tensor("workspace", "bytes", "uint8"), _tensor("alpha", "one", "float32")


def _plain_function(x: str, weight: str) -> PackedFunction:
    matrices = _tensor("x", "... k", x), _tensor("weight", "n k", weight)
    return PackedFunction(
        (*matrices, _WORKSPACE, _ALPHA, _tensor("out", "... n", "float16")), _plain
    )


def _grouped_function(x: Sequence[str], weight: Sequence[str], *alpha: Parameter) -> PackedFunction:
    matrices = _tensor("x", "m k", *x), _tensor("weight", "groups n k", *weight)
    ends, out = (
        _tensor("indptr", "groups", "int64"),
        _tensor("out", "m n", *(["float16"] if alpha else x)),
    )
    return PackedFunction((*matrices, ends, _WORKSPACE, *alpha, out), _grouped)


def _block_scaled_function(batch: str, rows: str) -> PackedFunction:
    parameters = (
        _tensor("a", f"{batch} {rows} k", _E4M3),
        _tensor("b", f"{batch} n k", _E4M3),
        _tensor("scales_a", f"{batch} k_blocks {rows}", "float32"),
        _tensor("scales_b", f"{batch} n_blocks k_blocks", "float32"),
        _WORKSPACE,
        Parameter("block_size_0"),
        Parameter("block_size_1"),
        _tensor("out", f"{batch} {rows} n", *HALVES),
    )
    return PackedFunction(parameters, _block_scaled)


FUNCTIONS = {
    "cutlass.group_gemm": _grouped_function(HALVES, HALVES),
    **{
        f"cutlass.group_gemm_{name}_fp16": _grouped_function([x], [weight], _ALPHA)
        for name, (x, weight) in _PAIRS.items()
    },
    **{f"cutlass.gemm_{name}_fp16": _plain_function(*pair) for name, pair in _PAIRS.items()},
    "cutlass.groupwise_scaled_gemm_e4m3fn_e4m3fn": _block_scaled_function("", _ROWS),
    "cutlass.groupwise_scaled_bmm_e4m3fn_e4m3fn": _block_scaled_function("batch", "m"),
}


def read_call(
    name: str, arguments: Sequence[object], dynamic: Sequence[str] = ()
) -> tuple[Gemm, list[int]]:
    """The workload of a call, and the places of the arguments that are its buffers.

    The workload takes any size along the `dynamic` axes, whatever these arguments have there.
    """
    try:
        return _read_call(FUNCTIONS[name], arguments, dynamic)
    except CutlassError as error:
        raise CutlassError(f"{name}: {error}.") from None


def _read_call(
    function: PackedFunction, arguments: Sequence[object], dynamic: Sequence[str]
) -> tuple[Gemm, list[int]]:
    if len(arguments) != len(function.parameters):
        names = ", ".join(parameter.name for parameter in function.parameters)
        raise CutlassError(f"it takes ({names}), not {len(arguments)} arguments")
    first = arguments[0]
    rows = [f"{_ROWS}{n}" for n in range(max(len(getattr(first, "shape", ())) - 1, 1))]
    known, read = dict[str, tuple[int | None, str]](), dict[int, tuple[str, list[str], str]]()
    for place, (parameter, given) in enumerate(zip(function.parameters, arguments, strict=True)):
        if parameter.axes is None:
            if type(given) is not int or given != BLOCK:
                raise CutlassError(f"{parameter.name} is {given!r}; it must be {BLOCK}")
            continue
        axes = [each for axis in parameter.axes for each in (rows if axis == _ROWS else [axis])]
        _check(parameter, axes, given, known)
        if parameter is not _WORKSPACE and isinstance(given, Tensor):
            read[place] = parameter.name, axes, given.dtype

    sizes, symbols = dict[str, Size](), list[Symbol]()
    for axis in dict.fromkeys(axis for _, axes, _ in read.values() for axis in axes):
        if (size := known[axis][0]) is None or axis.rstrip("0123456789") in dynamic:
            sizes[axis] = Size(1, (len(symbols),))
            symbols.append(Symbol(axis.replace(_ROWS, "axis")))
        else:
            sizes[axis] = Size(size)
    views = {
        name: View.whole(number, dtype, tuple(map(sizes.__getitem__, axes)))
        for number, (name, axes, dtype) in enumerate(read.values())
    }
    buffers = tuple(Buffer(view.shape, view.dtype) for view in views.values())
    return replace(function.read(views), signature=Signature(buffers, tuple(symbols))), [*read]


def _check(
    parameter: Parameter, axes: list[str], given: object, known: dict[str, tuple[int | None, str]]
) -> None:
    """`known` has each axis's size so far, and the parameter that gave it."""
    name, spelt = parameter.name, ", ".join(parameter.axes or ())
    if not isinstance(given, Tensor):
        raise CutlassError(f"{name} must be a tensor of the shape ({spelt})")
    if given.dtype not in parameter.dtypes:
        raise CutlassError(f"{name} is {given.dtype}; it must be {' or '.join(parameter.dtypes)}")
    if len(given.shape) != len(axes):
        raise CutlassError(f"{name} has the shape {given.shape}; it must be ({spelt})")
    for axis, size in zip(axes, given.shape, strict=True):
        before, source = known.get(axis, (None, name))
        if None not in (size, before) and size != before:
            raise CutlassError(
                f"{name} has the shape {given.shape}, as ({spelt}), "
                f"where {source} has {before} in place of its {size}"
            )
        known[axis] = (size, name) if before is None else (before, source)
