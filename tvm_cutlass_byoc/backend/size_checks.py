"""Makes a function refuse the sizes that its attributes rule out, whoever calls it.

A loaded model checks first, in better words. These checks serve TVM's VM on its own.
"""

import functools
import operator
from collections.abc import Iterator

import tvm
from tvm import relax, tirx

from ..graph import map_functions, relax_ir

_EQUALS_NUMBER = 0  # The code of TVM's `MatchShapeCode::kAssertEqualToImm`.
_NOTHING = relax.TupleType([])


def with_size_checks(mod: tvm.IRModule) -> tvm.IRModule:
    return map_functions(mod, _checking)


def _conditions(function: relax.Function) -> Iterator[tuple[tvm.ir.Expr, str]]:
    """Each condition on the dynamic dimensions, and the message for a call that fails it."""
    types = relax.TupleType([var.ty for var in function.params])
    symbols = {symbol.name: symbol for symbol in relax.analysis.tir_vars_in_type(types)}
    for name, (period, allowed) in relax_ir.remainders(function).items():
        if name in symbols:
            matches = (tirx.EQ(symbols[name] % period, tirx.IntImm("int64", n)) for n in allowed)
            message = f"{name} modulo {period} must be one of {list(allowed)}"
            yield functools.reduce(operator.or_, matches), message


def _checking(function: relax.Function) -> relax.Function:
    def check(condition: tvm.ir.Expr, message: str) -> relax.VarBinding:
        # The VM's own check of a shape, which runs on the host, and needs no Python.
        shape = relax.ShapeExpr([condition.astype("int64")])
        numbers = map(relax.prim_value, (1, _EQUALS_NUMBER, 1))
        arguments = [shape, relax.op.null_value(), *numbers, tvm.ir.StringImm(message)]
        call = relax.Call(relax.ExternFunc("vm.builtin.match_shape"), arguments, ty_args=[_NOTHING])
        return relax.VarBinding(relax.Var("checked", _NOTHING), call)

    if not (checks := [check(*each) for each in _conditions(function)]):
        return function
    body = relax.SeqExpr([relax.BindingBlock(checks), *function.body.blocks], function.body.body)
    checked = relax.Function(function.params, body, function.ret_ty, False, function.attrs)
    return relax.BlockBuilder().normalize(checked)
