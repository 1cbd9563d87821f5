"""Reads the expressions in a partition's body as sizes, strided views and elementwise trees."""

from collections.abc import Callable
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import relax

from ..workloads import ELEMENTWISE, Declined, Size, Source, Step, Tree, View
from ..workloads.dtypes import DTYPES, is_exact_cast
from ..workloads.sizes import ONE, ZERO, Shape
from . import ir


class Body:
    """A partition's bindings, with those of the composite functions that it calls."""

    def __init__(self, function: relax.Function) -> None:
        self.parameters = {parameter: index for index, parameter in enumerate(function.params)}
        self.symbols: list[tvm.ir.Expr] = []
        self.definitions: dict[relax.Var, relax.Expr] = {}
        self.result = self._inline(function)

    def _inline(self, function: relax.Function) -> relax.Expr:
        for binding in ir.bindings(function.body):
            value = binding.value
            if isinstance(value, relax.Call) and isinstance(value.op, relax.Var):
                callee = self.resolve(value.op)
                self.definitions.update(zip(callee.params, value.args, strict=True))
                self._alias_symbols(callee, value)
                value = self._inline(callee)
            self.definitions[binding.var] = value
        return function.body.body

    def _alias_symbols(self, callee: relax.Function, call: relax.Call) -> None:
        for parameter, argument in zip(callee.params, call.args, strict=True):
            pairs = zip(ir.dimensions(parameter) or (), ir.dimensions(argument) or (), strict=False)
            for inner, outer in pairs:
                if isinstance(inner, relax.Var) and not inner.same_as(outer):
                    self.definitions[inner] = outer

    def resolve(self, expr: relax.Expr) -> relax.Expr:
        while isinstance(expr, relax.Var) and expr in self.definitions:
            expr = self.definitions[expr]
        return expr

    def size(self, expr: tvm.ir.Expr) -> Size:
        """Whatever is not a product, such as `n + 1`, becomes a symbol of its own."""
        expr = self.resolve(expr)
        if isinstance(expr, tvm.tirx.IntImm):
            return Size(expr.value)
        if isinstance(expr, tvm.tirx.Mul):
            return self.size(expr.a) * self.size(expr.b)
        if not any(tvm_ffi.structural_equal(expr, known) for known in self.symbols):
            self.symbols.append(expr)
        matches = [tvm_ffi.structural_equal(expr, known) for known in self.symbols]
        return Size(1, (matches.index(True),))

    def shape(self, expr: relax.Expr) -> Shape:
        dimensions = ir.dimensions(expr)
        if dimensions is None:
            raise Declined("a shape is unknown; R.match_cast can give it symbolic dimensions")
        return tuple(map(self.size, dimensions))

    def dtype(self, expr: relax.Expr) -> str:
        if ir.dtype(expr) not in DTYPES:
            raise Declined(f"no kernel takes {ir.dtype(expr)}")
        return ir.dtype(expr)

    def view(self, expr: relax.Expr) -> View:
        expr = self.resolve(expr)
        if isinstance(expr, relax.Var):
            return View.whole(self.parameters[expr], self.dtype(expr), self.shape(expr))
        if isinstance(expr, relax.TupleGetItem):
            return _read_split(self, self.resolve(expr.tuple_value), expr.index)
        name = ir.op_name(expr)
        if name == "astype" and is_exact_cast(ir.dtype(expr.args[0]), ir.dtype(expr)):
            return self.view(expr.args[0])
        if name not in VIEWS:
            raise Declined(f"an operand comes from {name or 'a constant bound into the partition'}")
        return VIEWS[name](self, expr, self.view(expr.args[0]))


def _read_reshape(body: Body, call: relax.Call, data: View) -> View:
    return data.reshape(body.shape(call))


def _read_permute(body: Body, call: relax.Call, data: View) -> View:
    axes = call.attrs.axes
    return data.permute(range(len(data.shape))[::-1] if axes is None else list(map(int, axes)))


def _read_slice(body: Body, call: relax.Call, data: View) -> View:
    axes, starts, _, *rest = (
        [body.size(field) for field in body.resolve(argument).fields] for argument in call.args[1:]
    )
    shape = body.shape(call)
    for axis, start, step in zip(axes, starts, rest[0] if rest else [ONE] * len(axes), strict=True):
        extent = data.shape[axis.coefficient]
        first = extent.plus(start) if start.coefficient < 0 else start
        if first is None or not _is_inside(first, extent) or step.symbols or step.coefficient < 1:
            raise Declined("a slice of an operand has a dynamic start or a negative step")
        data = data.slice(axis.coefficient, first, shape[axis.coefficient], step.coefficient)
    return data


def _is_inside(start: Size, extent: Size) -> bool:
    """Relax clamps a start that lies outside its axis, so it must be known to lie inside."""
    is_comparable = start.symbols == extent.symbols
    return start == ZERO or (is_comparable and 0 <= start.coefficient < extent.coefficient)


def _read_split(body: Body, call: relax.Expr, index: int) -> View:
    if ir.op_name(call) != "split":
        raise Declined("an operand is a field of a tuple")
    data, axis = body.view(call.args[0]), call.attrs.axis
    lengths = [body.size(piece.shape.values[axis]) for piece in call.ty.fields]
    cuts = call.attrs.indices_or_sections
    are_ordered = isinstance(cuts, tvm.tirx.IntImm) or [0, *map(int, cuts)] == sorted(
        [0, *map(int, cuts)]
    )
    if any(length.symbols for length in lengths) or not are_ordered:
        raise Declined("a split of an operand has dynamic or overlapping pieces")
    start = Size(sum(length.coefficient for length in lengths[:index]))
    return data.slice(axis, start, lengths[index])


# The ops that a kernel does for free, by reading its operand with other strides.
RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")
VIEWS: dict[str, Callable[[Body, relax.Call, View], View]] = {
    **dict.fromkeys(RESHAPES, _read_reshape),
    "permute_dims": _read_permute,
    "broadcast_to": lambda body, call, data: data.broadcast(body.shape(call)),
    "strided_slice": _read_slice,
}


def is_elementwise(value: relax.Expr) -> bool:
    """Whether a tree can hold this value."""
    name = ir.op_name(value)
    if (name != "astype" and name not in ELEMENTWISE) or ir.dimensions(value) is None:
        return False
    tensors = [argument for argument in value.args if ir.scalar(argument) is None]
    if any(ir.dimensions(t) is None or ir.dtype(t) not in DTYPES for t in (value, *tensors)):
        return False
    return name == "astype" or ELEMENTWISE[name].takes_integers or DTYPES[ir.dtype(value)].is_float


def is_row_lookup(value: relax.Expr) -> bool:
    """Whether this is an embedding: rows of a matrix, chosen by integers."""
    return (
        ir.op_name(value) == "take"
        and value.args[0].ty.ndim == 2
        and value.attrs.axis in (0, -2)
        and value.attrs.mode in ("fast", "clip", "wrap")
        and ir.dtype(value.args[1]) in ("int32", "int64")
    )


class TreeBuilder:
    """Collects a tree whose sources are all broadcast to `shape`."""

    def __init__(self, body: Body, shape: Shape) -> None:
        self._body, self._shape = body, shape
        self._steps: list[Step] = []
        self._sources: list[Source] = []
        self._known: dict[relax.Expr, int] = {}
        self._stored: dict[relax.Expr, View] = {}

    def add(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    def define(self, expr: relax.Expr, step: int) -> None:
        self._known[expr] = step

    def define_source(self, expr: relax.Expr, view: View) -> None:
        """If the tree uses `expr`, it reads `view`."""
        self._stored[expr] = view

    def read(self, expr: relax.Expr) -> int:
        expr = self._body.resolve(expr)
        if expr not in self._known:
            self._known[expr] = self.add(self._step(expr))
        return self._known[expr]

    def _step(self, expr: relax.Expr) -> Step:
        body, dtype = self._body, self._body.dtype(expr)
        if (value := ir.scalar(expr)) is not None:
            return Step("constant", dtype, value=value)
        if is_elementwise(expr) and expr not in self._stored:
            name = ir.op_name(expr)
            arguments = [self._argument(argument, dtype) for argument in expr.args]
            for attribute in ELEMENTWISE[name].attributes if name in ELEMENTWISE else ():
                constant = Step("constant", dtype, value=getattr(expr.attrs, attribute))
                arguments.append(self.add(constant))
            return Step(name, dtype, tuple(arguments))
        if is_row_lookup(expr):
            table, indices = map(body.view, expr.args)
            if table.shape[1] != self._shape[-1] or table.strides[1] != ONE:
                raise Declined("a table's rows are not contiguous")
            indices = indices.with_unit_axis(len(indices.shape)).broadcast(self._shape)
            table = table.with_unit_axis(0).with_unit_axis(0)
            source = Source(table, indices, wraps=expr.attrs.mode == "wrap")
        else:
            source = Source((self._stored.get(expr) or body.view(expr)).broadcast(self._shape))
        self._sources.append(source)
        return Step("source", dtype, value=len(self._sources) - 1)

    def _argument(self, argument: relax.Expr, dtype: str) -> int:
        if isinstance(argument, tvm.tirx.IntImm | tvm.tirx.FloatImm):
            return self.add(Step("constant", dtype, value=argument.value))
        return self.read(argument)

    @property
    def views(self) -> list[View]:
        """The views that follow the shape: for a lookup, its indices."""
        return [source.indices or source.view for source in self._sources]

    def build(self, results: list[int], views: list[View]) -> Tree:
        """The tree, with `views` in place of those of `self.views`."""
        sources = [
            replace(source, indices=view) if source.indices else Source(view)
            for source, view in zip(self._sources, views, strict=True)
        ]
        return Tree(tuple(self._steps), tuple(sources), tuple(results))
