"""Keeps the kernels that TVM compiles inside their tensors, for callers that check nothing.

TVM plans memory for the upper bounds of dynamic dimensions, and the frontends simplify by their
ranges, yet neither tests a size. Nor does TVM test an index.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import op

from ..graph import Extent, Graph, Node, is_offloaded, map_regions, relax_ir, rule

_ALONG_AN_AXIS = ("gather_elements", "scatter_elements")
_BY_TUPLE = ("index_tensor", "index_put")
_BY_LAST_AXIS = ("gather_nd", "scatter_nd")
_ANY = relax.AnyType()


def within_bounds(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod`, where a size outside its range raises, and an index outside its axis is clamped."""
    mod = mod.clone()
    for name, function in relax_ir.functions(mod):
        if not is_offloaded(function):
            function = map_regions(function, _clamp_indices, only=_is_indexing)
            mod[name] = _with_size_checks(function, mod)
    return mod


@rule("take")
def clamp_take(graph: Graph, node: Node) -> Node | None:
    """A partition's body clamps too, as its kernel does, since any target may compile it."""
    if node.attrs.mode != "fast":
        return None
    return graph.call(op.take, *node.args, node.attrs.axis, mode="clip")


def _is_indexing(value: relax.Expr) -> bool:
    name = relax_ir.op_name(value)
    is_unchecked = name == "take" and value.attrs.mode == "fast"
    return is_unchecked or name in (*_ALONG_AN_AXIS, *_BY_TUPLE, *_BY_LAST_AXIS)


def _clamp_indices(graph: Graph) -> None:
    def rebuild(node: Node, args: list[Node]) -> Node:
        if node.op == "take" or not _is_indexing(node.expr):
            return graph.rebuild(node, args)
        x, indices, *rest = args
        if node.op in _ALONG_AN_AXIS:
            indices = _clamped(graph, indices, [x.shape[node.attrs.axis]])
        elif node.op in _BY_TUPLE:
            pairs = zip(graph.fields(indices), x.shape, strict=False)
            indices = graph.call(relax.Tuple, [_clamped(graph, each, [n]) for each, n in pairs])
        elif isinstance(count := indices.shape[-1], int):
            extents = x.shape[getattr(node.attrs, "batch_dims", 0) :]
            indices = _clamped(graph, indices, extents[:count])
        return graph.rebuild(node, [x, indices, *rest])

    graph.apply((clamp_take,), rebuild)


def _clamped(graph: Graph, indices: Node, extents: Sequence[Extent]) -> Node:
    """With several extents, the last axis has an index for each. One may count from the end."""
    if not extents or 0 in extents:
        return indices
    call, sizes = graph.call, [graph.extent(extent, "int64") for extent in extents]
    size = call(op.concat, [graph.reshape(n, (1,)) for n in sizes]) if sizes[1:] else sizes[0]
    last = call(op.subtract, size, graph.const(1, "int64"))
    within = call(op.minimum, graph.cast(indices, "int64"), last)
    return call(op.floor_mod, call(op.maximum, within, call(op.negative, size)), size)


def _with_size_checks(function: relax.Function, mod: tvm.IRModule) -> relax.Function:
    """Each check follows the parameter or the `match_cast` that gives a dimension its size."""
    lows, highs = relax_ir.bounds(function)
    remainders = relax_ir.remainders(function)
    unchecked = lows.keys() | highs.keys() | remainders.keys()

    def checks(variables: Sequence[relax.Var]) -> Iterator[relax.Binding]:
        types = relax.TupleType([var.ty for var in variables])
        for size in relax.analysis.definable_tir_vars_in_type(types):
            if size.name in unchecked:
                unchecked.remove(size.name)
                allowed = lows.get(size.name, 0), highs.get(size.name), remainders.get(size.name)
                name = _add_check(mod, size.name, *allowed)
                result = relax.call_pure_packed(name, size, ty_args=_ANY)
                # TVM drops any binding that nothing reads, unless it is a cast that may fail.
                boxed = relax.call_pure_packed("vm.builtin.make_tuple", result, ty_args=_ANY)
                ty = relax.TupleType([_ANY])
                yield relax.MatchCast(relax.Var("checked", ty), boxed, ty)

    if not unchecked or not function.body.blocks:
        return function
    blocks, bindings = [], list(checks(function.params))
    for block in function.body.blocks:
        for binding in block.bindings:
            is_cast = isinstance(binding, relax.MatchCast)
            bindings += [binding, *checks([binding.var] * is_cast)]
        blocks.append(type(block)(bindings))
        bindings = []
    body = relax.SeqExpr(blocks, function.body.body)
    checked = relax.Function(
        function.params, body, function.ret_ty, function.is_pure, function.attrs
    )
    return relax.BlockBuilder().normalize(checked)


def _add_check(mod: tvm.IRModule, dimension: str, low: int, high: int | None, skips: Any) -> str:
    """Adds a host function, named as TVM's own on sizes are. A CUDA graph holds none of it."""
    size = tirx.Var("size", "int64")
    holds = size >= low if high is None else tirx.all(size >= low, size <= high)
    taken = f"{low} or more" if high is None else f"{low} to {high}"
    if skips:
        period, allowed = skips
        matches = (tirx.EQ(size % period, tirx.IntImm("int64", n)) for n in allowed)
        holds = tirx.all(holds, tirx.any(*matches))
        taken += f", where {dimension} modulo {period} must be one of {list(allowed)}"
    message = (
        f"{dimension} is out of range: this build takes {taken}; compile it with a wider range"
    )
    kind, text = map(tvm.ir.StringImm, ("ValueError", message))
    # TVM's C++ takes the condition first, whatever its Python wrapper calls that argument.
    body = tirx.SeqStmt([tirx.AssertStmt(holds, kind, [text]), tirx.Return(size)])
    name = f"shape_func_check_{hashlib.sha256(message.encode()).hexdigest()[:8]}"
    attributes = {"tirx.is_host_func": True, "tirx.is_scheduled": True, "s_tir": True}
    mod[name] = tirx.PrimFunc([size], body, size.ty).with_attrs(
        {"global_symbol": name, **attributes}
    )
    return name
