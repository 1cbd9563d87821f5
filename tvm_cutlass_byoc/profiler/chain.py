"""A model as the profiler runs it: its offloaded calls in order, wired as in `main`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import tvm
from tvm import relax

from ..patterns import ir
from ..patterns.body import RESHAPES
from ..workloads import Workload


@dataclass(frozen=True)
class Link:
    workload: Workload
    tensors: tuple[Hashable, ...]  # A name for each buffer. Equal names are the same memory.


def chain_of(mod: tvm.IRModule, workloads: Mapping[relax.GlobalVar, Workload]) -> list[Link]:
    """Whatever TVM computes between the calls is left out: its results count as inputs."""
    links: list[Link] = []
    names: dict[relax.Expr, Hashable] = {}
    for name, function in ir.relax_functions(mod):
        for binding in () if name in workloads else ir.bindings(function.body):
            value = binding.value
            if isinstance(value, relax.Call) and value.op in workloads:
                workload = workloads[value.op]
                inputs = [names.get(argument, argument) for argument in value.args]
                results = range(len(workload.signature.buffers) - len(inputs))
                links.append(Link(workload, (*inputs, *((binding.var, n) for n in results))))
                names[binding.var] = binding.var, 0
            elif isinstance(value, relax.TupleGetItem):
                names[binding.var] = value.tuple_value, value.index
            elif isinstance(value, relax.Var) or ir.op_name(value) in RESHAPES:
                source = next(ir.operands(value), binding.var)
                names[binding.var] = names.get(source, source)
    return links
