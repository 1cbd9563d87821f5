"""Reads a TIR function of plain loop nests as one formula for an element of its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import prim

from ..workloads import Declined

# Far past a norm or a decoder. Inlining a shared step can double a formula.
_MOST_TERMS = 256
_NOT_PLAIN = "it is not a sequence of plain loop nests"


class Term(NamedTuple):
    """`op` is a TIR node's class, such as Mul, an intrinsic, such as sqrt, or one of these.

    | op     | value                  | arguments                          |
    |--------|------------------------|------------------------------------|
    | number | the number             |                                    |
    | index  | an axis of the result  |                                    |
    | load   | a parameter's place    | its indices                        |
    | sum    | how many terms it adds | the term, whose `summed` counts up |
    """

    op: str
    dtype: str
    arguments: tuple["Term", ...] = ()
    value: Any = None


SUMMED = Term("summed", "int64")


def index(axis: int) -> Term:
    return Term("index", "int64", value=axis)


@dataclass(frozen=True)
class _Definition:
    """`buffer[indices] = value`, or the sum of `value` over `summed`."""

    indices: list[tirx.Var]
    value: tvm.ir.Expr
    summed: tirx.IterVar | None


def formula_of(function: tirx.PrimFunc) -> Term:
    """The value of the last parameter at `index(0), index(1), ...`. Raises Declined."""
    *inputs, output = function.params
    root = function.body
    _require(isinstance(root, s_tir.SBlockRealize) and _is_plain(root) and not root.block.iter_vars)
    _require(all(_is_dense(each) for each in (*function.params, *root.block.alloc_buffers)))
    definitions: dict[tirx.Var, _Definition] = {}
    for nest in getattr(root.block.body, "seq", [root.block.body]):
        buffer, definition = _read_nest(nest)
        reads: list[tvm.ir.TensorLoad] = []
        tvm_ffi.structural_walk(definition.value, (tvm.ir.TensorLoad, reads.append))
        known = {*inputs, *definitions}
        _require(buffer not in known and all(read.source in known for read in reads))
        definitions[buffer] = definition
    _require(output in definitions)
    return _Inliner(inputs, definitions).element(output, list(map(index, range(len(output.shape)))))


class _Inliner:
    def __init__(self, inputs: list[tirx.Var], definitions: Mapping[tirx.Var, _Definition]) -> None:
        self._places = {buffer: place for place, buffer in enumerate(inputs)}
        self._definitions, self._count, self._is_summing = definitions, 0, False

    def element(self, buffer: tirx.Var, indices: list[Term]) -> Term:
        if buffer in self._places:
            return Term("load", str(buffer.dtype), tuple(indices), self._places[buffer])
        definition = self._definitions[buffer]
        scope = dict(zip(definition.indices, indices, strict=True))
        if (summed := definition.summed) is None:
            return self._read(definition.value, scope)
        _require(not self._is_summing and isinstance(summed.dom.extent, prim.IntImm))
        self._is_summing = True
        term = self._read(definition.value, scope | {summed.var: SUMMED})
        self._is_summing = False
        return Term("sum", term.dtype, (term,), int(summed.dom.extent))

    def _read(self, expr: Any, scope: Mapping[tirx.Var, Term]) -> Term:
        self._count += 1
        if self._count > _MOST_TERMS:
            raise Declined(f"its formula has over {_MOST_TERMS} terms")
        if expr in scope:
            return scope[expr]
        op, dtype = type(expr).__name__, str(expr.ty.dtype)
        if isinstance(expr, prim.IntImm | prim.FloatImm):
            return Term("number", dtype, value=expr.value)
        if isinstance(expr, tvm.ir.TensorLoad):
            return self.element(expr.source, [self._read(each, scope) for each in expr.indices])
        if isinstance(expr, tvm.ir.Call) and isinstance(expr.op, tvm.ir.Op):
            op, operands = expr.op.name.rpartition(".")[2], expr.args
        elif isinstance(expr, prim.BinaryOpExpr):
            operands = expr.a, expr.b
        elif isinstance(expr, prim.Cast):
            operands = (expr.value,)
        else:
            raise Declined(f"its formula has a {op}")
        return Term(op, dtype, tuple(self._read(each, scope) for each in operands))


def _read_nest(nest: Any) -> tuple[tirx.Var, _Definition]:
    """Loops round one block, which stores each element of a buffer once or sums into it."""
    loops = {}
    while isinstance(nest, tirx.For):
        _require(_equal(nest.min, 0) and nest.step is None and nest.thread_binding is None)
        loops[nest.loop_var], nest = nest.extent, nest.body
    _require(isinstance(nest, s_tir.SBlockRealize) and _is_plain(nest))
    block, store = nest.block, nest.block.body
    _require(isinstance(store, tirx.BufferStore) and set(nest.iter_values) == loops.keys())
    _require(len(nest.iter_values) == len(loops))
    extents = {}
    for axis, loop in zip(block.iter_vars, nest.iter_values, strict=True):
        _require(_equal(axis.dom.min, 0) and _equal(axis.dom.extent, loops[loop]))
        extents[axis.var] = axis.dom.extent
    for var, size in zip(store.indices, store.buffer.shape, strict=True):
        _require(var in extents and _equal(extents.pop(var), size))
    if not extents and block.init is None:
        return store.buffer, _Definition(list(store.indices), store.value, None)

    summed, start = [axis for axis in block.iter_vars if axis.var in extents], block.init
    _require(len(summed) == 1 and summed[0].iter_type == tirx.IterVar.CommReduce)
    _require(isinstance(start, tirx.BufferStore) and isinstance(store.value, prim.Add))
    total = store.buffer[tuple(store.indices)]
    _require(_equal(start.buffer[tuple(start.indices)], total) and _equal(start.value, 0))
    _require(_equal(store.value.a, total))
    return store.buffer, _Definition(list(store.indices), store.value.b, summed[0])


def _is_plain(realize: s_tir.SBlockRealize) -> bool:
    return _equal(realize.predicate, 1) and not realize.block.match_buffers


def _is_dense(buffer: tirx.Var) -> bool:
    is_buffer = isinstance(buffer.ty, tirx.BufferType)
    return is_buffer and not buffer.strides and _equal(buffer.elem_offset, 0)


def _equal(a: Any, b: Any) -> bool:
    """A number equals itself in every type."""
    if isinstance(a, prim.IntImm | prim.FloatImm):
        return a.value == (b.value if isinstance(b, prim.IntImm | prim.FloatImm) else b)
    return tvm_ffi.structural_equal(a, b)


def _require(condition: bool) -> None:
    if not condition:
        raise Declined(_NOT_PLAIN)
