"""Turn the `main` function of a saved Relay module into a list of nodes."""

from collections.abc import Mapping

import numpy as np

from ...errors import CutlassError
from ..tracing import files, limits
from ..tracing.inputs import InputSpec, Shapes, unique
from ..tracing.source import MALFORMED, Block, SourceModel, SourceOp
from ..tracing.values import Constant, stored
from . import weights
from .arrays import read_params
from .attributes import Attributes
from .objects import Object, read_root

# For each kind of expression but a call: the fields that hold its operands.
_OPERANDS = {
    "relay.TupleGetItem": ("tuple_value",),
    "relay.Let": ("value", "body"),
    "relay.If": ("cond",),
}


def read_model(
    path: files.PathLike,
    params: files.PathLike | Mapping[str, np.ndarray] | None,
    shapes: Shapes | None,
) -> SourceModel:
    root = read_root(path)
    arrays = (
        params if isinstance(params, Mapping) else {} if params is None else read_params(params)
    )
    try:
        functions = _functions(root)
        function = functions["main"]
        if function.kind != "relay.Function":
            raise ValueError(f"it holds a {function.kind}, not a Relay function")
        variables: dict[str, InputSpec] = {}
        names = {}
        for variable in function.children("params"):
            name = unique(variable.child("vid").text("name_hint"), variables)
            variables[name], names[variable.index] = _input(name, variable), name
        reader = _ExpressionReader(names, functions)
        body = reader.block(function.child("body"), 0)
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CutlassError(
            f"Cannot read {path} as a Relay module: {cause}. Save it with tvm.ir.save_json(mod)."
        ) from error
    bound = weights.bind(variables, arrays, body, shapes or {})
    inputs = [spec for name, spec in variables.items() if name not in bound]
    return SourceModel(inputs, Block(body.nodes, body.results, {**reader.constants, **bound}))


def _functions(root: Object) -> dict[str, Object]:
    if root.kind != "IRModule":
        return {"main": root}
    entries = root.children("functions")
    names = [variable.text("name_hint") for variable in entries[::2]]
    return dict(zip(names, entries[1::2], strict=True))


def _input(name: str, variable: Object) -> InputSpec:
    declared = variable.child("type_annotation") or variable.child("_checked_type_")
    if declared.kind != "relay.TensorType":
        raise ValueError(f"its parameter {name!r} is not declared as a tensor")
    dims = [
        dim.unboxed() if dim.kind == "IntImm" else dim.text("name") or None
        for dim in declared.children("shape")
    ]
    return InputSpec(name, declared.text("dtype"), dims)


class _ExpressionReader:
    def __init__(self, variables: dict[int, str], functions: dict[str, Object]) -> None:
        self.functions = functions
        self.open_calls: set[int] = set()
        # Each expression that is computed by now has a name, by its index.
        self.names = dict(variables)
        self.constants: dict[str, Constant] = {}
        self.count = 0

    def block(self, result: Object, depth: int) -> Block:
        """Each expression after its operands, without recursion: graphs are deep."""
        limits.check("The nesting of branches and calls", depth, limits.NESTING)
        nodes, entered = [], set()
        pending: list[tuple[Object, Object | None]] = [(result, None)]
        while pending:
            expr, value = pending.pop()
            if value:  # `expr` is the variable of a let.
                self.names[expr.index] = self.names[value.index]
            elif expr.index in self.names:
                continue
            elif waiting := [x for x in _operands(expr) if x.index not in self.names]:
                if expr.index in entered:
                    raise ValueError("an expression depends on itself")
                entered.add(expr.index)
                pending.append((expr, None))
                if expr.kind == "relay.Let":
                    value = expr.child("value")
                    pending += [(expr.child("body"), None), (expr.child("var"), value)]
                    waiting = [value]
                pending += [(operand, None) for operand in reversed(waiting)]
            else:
                entered.add(expr.index)
                self.names[expr.index] = name = f"\0{expr.index}"  # Like no parameter's name.
                if expr.kind != "relay.Constant":
                    nodes.append(self._node(name, expr, depth))
                elif name not in self.constants:
                    label = f"constant_{expr.integer('data')}"
                    self.constants[name] = stored(label, expr.array("data"))
        block = Block(nodes, [self.names[result.index]])
        for index in entered:  # A branch that is not taken computes nothing.
            del self.names[index]
        return block

    def _node(self, name: str, expr: Object, depth: int) -> SourceOp:
        self.count += 1
        limits.check("The number of ops", self.count, limits.NODES)
        operands = [self.names[operand.index] for operand in _operands(expr)]
        label = expr.child("span").child("source_name").string()
        if expr.kind == "relay.If":
            keys = ("true_branch", "false_branch")
            branches = [self.block(expr.child(key), depth + 1) for key in keys]
            return SourceOp("if", operands, [name], label=label, branches=branches)
        if expr.kind == "relay.Var":
            raise ValueError(f"{expr.child('vid').text('name_hint')!r} is no parameter of main")
        if expr.kind != "relay.Call":
            attrs = Attributes(expr.kind, expr)
            attrs.ignore(*attrs)  # The fields of such an expression are its structure.
            return SourceOp(expr.kind, operands, [name], attrs, label)
        callee = expr.child("op")
        if callee.kind == "Op":
            op = callee.string()
            return SourceOp(op, operands, [name], Attributes(op, expr.child("attrs")), label)
        function = self.functions.get(callee.text("name_hint"), callee)
        if function.kind != "relay.Function" or function.index in self.open_calls:
            return SourceOp(f"@{callee.text('name_hint') or 'closure'}", operands, [name])
        return SourceOp("call", [], [name], branches=[self._inlined(function, operands, depth + 1)])

    def _inlined(self, function: Object, arguments: list[str], depth: int) -> Block:
        variables = [variable.index for variable in function.children("params")]
        self.names.update(zip(variables, arguments, strict=True))
        self.open_calls.add(function.index)
        body = self.block(function.child("body"), depth)
        self.open_calls.remove(function.index)
        return body


def _operands(expr: Object) -> list[Object]:
    if not expr:
        raise ValueError("an expression is empty")
    if expr.kind in ("relay.Call", "relay.Tuple"):
        return expr.children("args" if expr.kind == "relay.Call" else "fields")
    return [expr.child(name) for name in _OPERANDS.get(expr.kind, ())]
