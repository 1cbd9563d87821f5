"""Bounds the expressions of TVM's fused kernels.

TVM inlines each elementwise op into its readers, so a value that is read twice is written out
twice. Over a chain of clips the expression doubles at each step, and its compile never ends.
"""

from collections.abc import Sequence

import tvm
from tvm import relax

from ..graph import map_functions, relax_ir
from ..graph.ops import ELEMENTWISE, VIEWS

_INLINED = (*ELEMENTWISE, *VIEWS, "broadcast_to", "strided_slice", "flip", "take", "concat")
_MOST_TERMS = 100  # The simplifier takes minutes over 500 terms of nested selects.


@tvm.transform.module_pass(opt_level=0, name="BoundInlining")
def bound_inlining(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
    """A value whose expression grows too large goes through a `match_cast`, where fusion stops."""
    return map_functions(mod, _with_cuts)


def _with_cuts(function: relax.Function) -> relax.Function:
    blocks = function.body.blocks
    if not (cuts := {var for block in blocks for var in _too_large(block.bindings)}):
        return function

    def written(binding: relax.Binding) -> list[relax.Binding]:
        if (var := binding.var) not in cuts:
            return [binding]
        stored = type(var)(var.name, var.ty)
        return [relax.VarBinding(stored, binding.value), relax.MatchCast(var, stored, var.ty)]

    blocks = [type(b)([new for old in b.bindings for new in written(old)]) for b in blocks]
    body = relax.SeqExpr(blocks, function.body.body)
    return relax.BlockBuilder().normalize(
        relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
    )


def _too_large(bindings: Sequence[relax.Binding]) -> list[relax.Var]:
    kernel_of, cuts = _kernels(bindings), []
    terms: dict[relax.Expr, int] = {}
    for binding in bindings:
        var, operands = binding.var, relax_ir.operands(binding.value)
        if relax_ir.op_name(binding.value) not in _INLINED:
            continue
        terms[var] = 1 + sum(terms.get(x, 0) for x in operands if kernel_of[x] == kernel_of[var])
        if terms[var] > _MOST_TERMS and kernel_of[var] != hash(var):
            cuts.append(var)
            terms[var] = 0
    return cuts


def _kernels(bindings: Sequence[relax.Binding]) -> dict[relax.Expr, int]:
    """A key for the kernel that computes each value. It is that of its readers, if they agree."""
    kernel_of: dict[relax.Expr, int] = {}
    for binding in reversed(bindings):
        if relax_ir.op_name(binding.value) not in _INLINED:
            kernel_of[binding.var] = hash(binding.var)
        kernel = kernel_of.setdefault(binding.var, hash(binding.var))
        for x in relax_ir.operands(binding.value):
            kernel_of[x] = kernel if kernel_of.get(x, kernel) == kernel else hash(x)
    return kernel_of
