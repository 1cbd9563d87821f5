"""Makes constants of a script's prepared weights, by running `prepare_weights` on the CPU."""

import copy
from collections.abc import Mapping

import tvm
from tvm import relax

from ..graph import relax_ir
from ..passes import Program
from ..passes.lifting import PREPARE
from ..passes.program import TRANSFORM_PARAMS
from .cpu import evaluate

Tensors = Mapping[relax.Var, tvm.runtime.Tensor]


def runs_once(name: str) -> bool:
    return name == PREPARE or name.endswith(TRANSFORM_PARAMS)


def take_prepared(program: Program, name: str, weights: Tensors) -> Tensors:
    """Takes a function's preparer out of the program. Returns the value of each of its results."""
    preparer = program.functions.pop(program.preparers.pop(name))
    results = [field for graph in preparer.graphs for root in graph.roots for field in root.args]
    parameters = program.functions[name].parameters
    parameters = parameters[len(parameters) - len(results) :]
    if all(node.op == "leaf" for node in results):
        return {var: weights[var] for var in parameters}
    alone = copy.copy(program)
    alone.source, alone.functions = tvm.IRModule(), {"prepare": preparer}
    preparer.source = preparer.source.with_attr("global_symbol", "prepare")
    values = evaluate(alone, "prepare", [weights[var] for var in preparer.parameters])
    return dict(zip(parameters, values, strict=True))


def with_constants(function: relax.Function, values: Tensors) -> relax.Function:
    """`values` are for its last parameters."""
    count = len(function.params) - len(values)
    pairs = zip(function.params[count:], values.values(), strict=True)
    bound = function.bind_params(dict(pairs)) if values else function
    return bound.without_attr(relax_ir.BOUND)


def as_transform_params(preparer: relax.Function, name: str) -> relax.Function:
    """In the form that TVM's `LiftTransformParams` gives: from one tuple to another."""
    preparer = preparer.with_attrs({"global_symbol": name, "num_input": 0})
    return relax.transform.BundleModelParams("params")(tvm.IRModule({name: preparer}))[name]
