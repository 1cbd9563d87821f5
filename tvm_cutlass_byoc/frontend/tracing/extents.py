"""Sizes as TIR expressions.

TVM infers shapes itself, and both it and the rewrites take two spellings for two sizes. So a size
keeps the spelling that TVM first gave it, and operands that must agree are made to.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
from tvm import relax, sym, tirx

from ...graph import relax_ir, sizes
from ...runtime.manifest import Remainders
from ...workloads.elementwise import OPS
from .dimensions import Dim, is_static
from .ranges import SizeSymbol
from .values import Tensor

_SIZE_OPS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Min: tirx.Min,
    sympy.Max: tirx.Max,
    sympy.Mod: tirx.floormod,
    sympy.Eq: tirx.EQ,
    sympy.Ne: tirx.NE,
    sympy.Lt: tirx.LT,
    sympy.Le: tirx.LE,
    sympy.Gt: tirx.GT,
    sympy.Ge: tirx.GE,
}


class Extents:
    def __init__(self) -> None:
        self._spellings: dict[Dim, tirx.Expr] = {}
        self._analyzer = sym.Analyzer()

    def __call__(self, dim: Dim) -> tirx.Expr:
        if is_static(dim) or dim.is_Integer:
            return tirx.IntImm("int64", int(dim))
        if dim not in self._spellings:
            self._spellings[dim] = self._spell(dim)
        return self._spellings[dim]

    def learn(self, tensor: Tensor, written: relax.Expr) -> None:
        """Keeps TVM's spelling of the sizes that a stride made."""
        for dim, extent in zip(tensor.shape, written.ty.shape.values, strict=True):
            if not is_static(dim) and dim.has(sympy.floor):
                self._spellings.setdefault(dim, extent)

    def attributes(self) -> dict[str, Any]:
        """The sizes that each dynamic dimension may have, as attributes of the function."""
        symbols = [dim for dim in self._spellings if isinstance(dim, SizeSymbol) and dim.bounds]
        thinned = (each for each in symbols if each.allowed is not None)
        patterns = {each.name: Remainders.of(each.sizes()) for each in thinned}
        attributes = {
            relax_ir.LOWER_BOUNDS: {each.name: each.bounds[0] for each in symbols if each.bounds},
            relax_ir.UPPER_BOUNDS: {each.name: each.bounds[1] for each in symbols if each.bounds},
            relax_ir.REMAINDERS: {name: each for name, each in patterns.items() if each.period > 1},
        }
        return {key: value for key, value in attributes.items() if value}

    def _spell(self, dim: Dim) -> tirx.Expr:
        if isinstance(dim, SizeSymbol):
            return tirx.Var(dim.name, "int64")
        if dim.is_Add and dim.has(sympy.floor):
            # A kernel reads an image's pixels as rows only if it sees their count as a product.
            factored = sympy.factor(dim)
            dim = dim if factored.could_extract_minus_sign() else factored
        if isinstance(dim, sympy.Pow) and dim.exp.is_positive:
            return functools.reduce(operator.mul, [self(dim.base)] * int(dim.exp))
        if isinstance(dim, sympy.floor):
            top, bottom = dim.args[0].as_numer_denom()
            if top.as_coeff_Add()[1].could_extract_minus_sign() and bottom.is_positive:
                # TVM would turn -n // 2 into n // -2, which it then gets wrong.
                return tirx.floordiv(self(bottom - 1 - top), self(bottom)) * -1
            return tirx.floordiv(self(top), self(bottom))
        # A constant factor goes last, where TVM's own simplifier puts it.
        terms = sorted(dim.args, key=lambda term: dim.is_Mul and bool(term.is_Integer))
        spelled = functools.reduce(_SIZE_OPS[type(dim)], map(self, terms))
        return self._analyzer.simplify(spelled) if dim.is_Add else spelled


def agreeing(tensor: Tensor, operands: Sequence[relax.Expr]) -> list[relax.Expr]:
    """The operands of `tensor`, reshaped where they spell one size in different ways.

    The shortest spelling wins. In a feature pyramid that is the convolution's, which then keeps
    its epilogue, and the upsampled map is reshaped.
    """
    shapes = [list(operand.ty.shape.values) for operand in operands]
    places = defaultdict(list)
    for number, shape in enumerate(shapes):
        for axis in range(-len(shape), 0):
            if sizes.from_expr(shape[axis]) != 1:
                places[_role(tensor, number, axis)].append((shape, axis))
    for group in places.values():
        if len({sizes.from_expr(shape[axis]) for shape, axis in group}) > 1:
            shortest = min((shape[axis] for shape, axis in group), key=lambda x: len(str(x)))
            for shape, axis in group:
                shape[axis] = shortest
    return list(map(reshaped, operands, shapes))


def reshaped(x: relax.Expr, shape: Sequence[tirx.Expr]) -> relax.Expr:
    old, new = (list(map(sizes.from_expr, each)) for each in (x.ty.shape.values, shape))
    return x if old == new else relax.op.reshape(x, relax.ShapeExpr(shape))


def _role(tensor: Tensor, operand: int, axis: int) -> Hashable:
    """Axes of one role have one size. `axis` counts from the end."""
    if tensor.op in OPS:
        return axis
    if tensor.op == "concat" and axis + len(tensor.shape) != tensor.attrs["axis"]:
        return axis
    if tensor.op == "matmul" and (axis < -2 or axis == -1 - operand):
        return axis if axis < -2 else "depth"
    return operand, axis
