"""Gives the stages whole functions: no subroutines, dataflow blocks, and the ops that they know."""

import graphlib

import tvm
from tvm import relax

from ...graph import is_offloaded, relax_ir
from .ops import with_known_ops


def flattened(mod: tvm.IRModule) -> tvm.IRModule:
    """A function that is in this form already stays the same object."""
    mod = mod.clone()
    functions = {name: each for name, each in relax_ir.functions(mod) if not is_offloaded(each)}
    callees = {
        name: functions.keys() & set(relax.analysis.all_global_vars(function))
        for name, function in functions.items()
    }
    recursive = {name for group in relax.analysis.detect_recursion(mod) for name in group}
    callees = {name: each - recursive for name, each in callees.items()}
    for name in graphlib.TopologicalSorter(callees).static_order():
        function = mod[name]
        if callees[name]:
            function = function.inline_functions({each: mod[each] for each in callees[name]})
        if callees[name] or not _is_one_dataflow_block(function):
            function = in_dataflow(function)
        mod[name] = with_known_ops(function)
    for name in set().union(*callees.values()):
        if "global_symbol" not in mod[name].attrs:
            del mod[name]
    return mod


def in_dataflow(function: relax.Function) -> relax.Function:
    """TVM fuses only within a dataflow block. A variable that only renames another goes."""
    transform = relax.transform
    passes = [transform.ToNonDataflow(), transform.ConvertToDataflow(1)]
    alone = tvm.IRModule({"alone": function.with_attr("global_symbol", "alone")})
    for each in (*passes, transform.CanonicalizeBindings()):
        alone = each(alone)
    new = alone["alone"]
    return relax.Function(new.params, new.body, new.ret_ty, new.is_pure, function.attrs)


def _is_one_dataflow_block(function: relax.Function) -> bool:
    blocks = function.body.blocks
    return len(blocks) == 1 and isinstance(blocks[0], relax.DataflowBlock)
