"""Small questions about Relax expressions."""

from collections.abc import Iterable, Iterator

import tvm
from tvm import relax

from ..errors import CutlassError

LOWER_BOUNDS, UPPER_BOUNDS = "tir_var_lower_bound", "tir_var_upper_bound"
# A period and its allowed remainders, for each dimension that skips some sizes in its range.
REMAINDERS = "tir_var_remainders"
# These attributes of a function say how it is compiled.
GROWS = "cutlass.grows"  # Its memory is not planned at the upper bounds.
BORROWS_WEIGHTS = "cutlass.borrows_weights"  # Its caller may write its weights between calls.
# The number of last parameters that become constants. The caller passes any other weight.
BOUND = "cutlass.bound"
IGNORES_PADDING = "cutlass.ignores_padding"  # No output shows a token that its mask hides.

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")
# The names of the ops whose result may be an operand's memory start so.
_ALIASING = (*RESHAPES, "call_", "memory.", "to_vdevice")


def require_module(mod: object) -> tvm.IRModule:
    if not isinstance(mod, tvm.IRModule):
        raise CutlassError(
            f"The module is a {type(mod).__name__}. Pass an IRModule: of the (mod, params) that a "
            "frontend returns, or the (mod, count) of tune_cutlass_kernels, the first."
        )
    return mod


def op_name(expr: relax.Expr) -> str:
    """The operator's name without "relax.", or "" for anything but a call of an operator."""
    if isinstance(expr, relax.Call) and isinstance(op := expr.op, tvm.ir.Op):
        return op.name.removeprefix("relax.")
    return ""


def dimensions(expr: relax.Expr) -> list[tvm.ir.Expr] | None:
    """The dimensions of a tensor or a shape, if they are known."""
    kind = expr.ty
    if isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr):
        return list(kind.shape.values)
    if isinstance(kind, relax.ShapeType) and kind.values is not None:
        return list(kind.values)
    return None


def dtype(expr: relax.Expr) -> str:
    return str(expr.ty.dtype)


def is_tensor_constant(expr: relax.Expr) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)


def scalar(expr: relax.Expr) -> float | None:
    """The value of a literal, or of a constant with one element."""
    if isinstance(expr, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return expr.value
    if is_tensor_constant(expr) and all(size == 1 for size in expr.value.shape):
        return expr.value.numpy().item()
    return None


def operands(value: relax.Expr) -> Iterator[relax.Expr]:
    """The variables and constants that a bound value reads. Symbolic sizes are not among them."""
    if isinstance(value, relax.Call):
        for argument in value.args:
            yield from operands(argument)
        if isinstance(value.op, relax.Var):
            yield value.op
    elif isinstance(value, relax.Tuple):
        for field in value.fields:
            yield from operands(field)
    elif isinstance(value, relax.TupleGetItem):
        yield from operands(value.tuple_value)
    elif isinstance(value, relax.If | relax.Function | relax.SeqExpr):
        yield from relax.analysis.free_vars(value)
    elif is_tensor_constant(value) or (
        isinstance(value, relax.Var) and not isinstance(value.ty, tvm.ir.PrimType)
    ):
        yield value


def bindings(body: relax.SeqExpr) -> Iterator[relax.Binding]:
    """Every binding, those in branches and in inner functions included."""
    for block in body.blocks:
        for binding in block.bindings:
            if isinstance(value := binding.value, relax.Function):
                yield from bindings(value.body)
            elif isinstance(value, relax.If):
                yield from bindings(value.true_branch)
                yield from bindings(value.false_branch)
            yield binding


def weights(function: relax.Function) -> list[relax.Var]:
    return list(function.params)[int(function.attrs.get("num_input", len(function.params))) :]


def fixed_weights(function: relax.Function) -> list[relax.Var]:
    """Nothing can be computed beforehand from a weight that may change between calls."""
    if BOUND in function.attrs:
        return list(function.params)[len(function.params) - int(function.attrs[BOUND]) :]
    return [] if BORROWS_WEIGHTS in function.attrs else weights(function)


def with_parameters(function: relax.Function, parameters: Iterable[relax.Var]) -> relax.Function:
    return relax.Function(
        list(parameters), function.body, function.ret_ty, function.is_pure, function.attrs
    )


def in_callers_symbols(callee: relax.Function, arguments: Iterable[relax.Expr]) -> relax.Function:
    extents = ([dimensions(x) or () for x in each] for each in (callee.params, arguments))
    symbols = {
        inner: outer
        for shapes in zip(*extents, strict=True)
        for inner, outer in zip(*shapes, strict=False)
        if isinstance(inner, relax.Var) and not inner.same_as(outer)
    }
    return callee.bind_symbolic_vars(symbols) if symbols else callee


def bounds(function: relax.Function) -> tuple[dict[str, int], ...]:
    """The lower bounds and the upper bounds that a function gives its dynamic dimensions."""
    given = (function.attrs.get(key, {}) for key in (LOWER_BOUNDS, UPPER_BOUNDS))
    return tuple({str(name): int(bound) for name, bound in each.items()} for each in given)


def remainders(function: relax.Function) -> dict[str, tuple[int, tuple[int, ...]]]:
    given = function.attrs.get(REMAINDERS, {}).items()
    return {str(name): (int(period), tuple(map(int, each))) for name, (period, each) in given}


def functions(mod: tvm.IRModule) -> list[tuple[relax.GlobalVar, relax.Function]]:
    found = [item for item in mod.functions_items() if isinstance(item[1], relax.Function)]
    return sorted(found, key=lambda item: item[0].name_hint)


def is_known(ty: relax.Type) -> bool:
    """Whether a type has all its shapes and dtypes."""
    if isinstance(ty, relax.TensorType):
        is_shaped = isinstance(ty.shape, relax.ShapeExpr)
        return is_shaped and ty.dtype is not None and ty.vdevice is None
    if isinstance(ty, relax.ShapeType):
        return ty.values is not None
    return isinstance(ty, relax.TupleType) and all(map(is_known, ty.fields))


def is_readable(ty: relax.Type) -> bool:
    """A known type, or a scalar on any device: variable-length attention takes two on the host."""
    return is_known(ty) or (
        isinstance(ty, relax.TensorType) and ty.ndim == 0 and ty.dtype is not None
    )


def written(function: relax.Function) -> set[relax.Expr]:
    """The values that a call may write in place, and those whose memory they may share."""
    found: set[relax.Expr] = set()
    for binding in reversed(list(bindings(function.body))):
        value, name = binding.value, op_name(binding.value)
        if "inplace" in name:
            arguments = value.args[1].fields if name == "call_tir_inplace" else value.args[1:]
            places = (int(place) for place in value.attrs.inplace_indices if int(place) >= 0)
            found.update(x for place in places for x in operands(arguments[place]))
        is_impure = isinstance(value, relax.Call) and not name and not _is_pure(value.op.ty)
        if is_impure or (binding.var in found and (not name or name.startswith(_ALIASING))):
            found.update(operands(value))
    return found


def _is_pure(callee: relax.Type) -> bool:
    return not isinstance(callee, relax.FuncType) or bool(callee.purity)


def describe(op: str, operands: Iterable[relax.Expr]) -> str:
    """Such as "matmul(float16[n, 8], float16[8, 4])"."""

    def tensor(expr: relax.Expr) -> str:
        sizes = dimensions(expr)
        shape = "?" if sizes is None else ", ".join(str(getattr(n, "value", n)) for n in sizes)
        return f"{dtype(expr)}[{shape}]"

    tensors = (tensor(each) for each in operands if isinstance(each.ty, relax.TensorType))
    return f"{op.removeprefix('nn.')}({', '.join(tensors)})"
