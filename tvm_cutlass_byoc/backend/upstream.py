"""Reviews what TVM's own `partition_for_cutlass` offloads, and hands back what no kernel takes."""

import warnings

import tvm
from tvm import relax

from ..graph import relax_ir
from ..workloads import Declined
from .partitions import partitions, read_workload
from .prim_funcs import with_relax_ops

_WORKSPACE = "WorkspaceSize"
_TOKEN_BYTES = 8  # Scripts expect attention to get a workspace, and our kernels read none.


def review_partitions(mod: tvm.IRModule) -> tvm.IRModule:
    mod, declined = mod.clone(), {}
    for name, function in partitions(mod):
        composite = function.body.blocks[0].bindings[0].value
        is_new = "Codegen" in function.attrs and _WORKSPACE not in function.attrs
        if not (is_new and isinstance(composite, relax.Function)):
            continue
        try:
            ops = (relax_ir.op_name(each.value) for each in relax_ir.bindings(composite.body))
            if "call_tir" in ops:
                function = _with_composite(function, with_relax_ops(composite, mod))
            read_workload(function)
        except Declined as reason:
            pattern = composite.attrs["Composite"]
            warnings.warn(f"TVM will compile a {pattern}, as {reason}.", stacklevel=1)
            # A partition only calls its composite, with its own parameters.
            declined[name] = relax.utils.copy_with_new_vars(composite)
            del mod[name]
        else:
            is_attention = "attention" in composite.attrs["Composite"]
            mod[name] = _with_workspace(function, composite) if is_attention else function
    if not declined:
        return mod
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function) and "Codegen" not in function.attrs:
            mod[name] = function.inline_functions(declined)
    return mod


def _with_workspace(partition: relax.Function, composite: relax.Function) -> relax.Function:
    marked = _with_composite(partition, composite.with_attr(_WORKSPACE, _TOKEN_BYTES))
    return marked.with_attr(_WORKSPACE, _TOKEN_BYTES)


def _with_composite(partition: relax.Function, composite: relax.Function) -> relax.Function:
    (block,) = partition.body.blocks
    first, *rest = block.bindings
    bindings = [relax.VarBinding(first.var, composite), *rest]
    body = relax.SeqExpr([type(block)(bindings)], partition.body.body)
    return relax.Function(
        partition.params, body, partition.ret_ty, partition.is_pure, partition.attrs
    )
