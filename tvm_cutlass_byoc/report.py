"""Says what a program offloads, what it leaves to TVM, and which fusions it does not make."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import tvm
from tvm import relax

from .backend.calls import with_external_calls
from .backend.lowering import tvm_launches
from .backend.outlining import from_partitions
from .graph import Node, relax_ir
from .options import Options
from .passes import Program
from .passes.lifting import PREPARE
from .patterns.partitioner import OFFLOAD
from .patterns.table import is_anchor
from .profiler import plan_all

# Stands for the upper bound of a dynamic dimension that has none.
_LARGE = 1024


@dataclass
class Report:
    """Each list has one entry for each call or op, in the order of the model."""

    _program: Program
    offloaded: list[str] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)
    other_ops: list[str] = field(default_factory=list)
    weight_ops: list[str] = field(default_factory=list)
    unfused: list[str] = field(default_factory=list)

    @cached_property
    def launches(self) -> list[str]:
        """The kernels of one call at the largest sizes: ours by label, and TVM's as `tvm:name`."""
        program = self._program
        mod, workloads = with_external_calls(program)
        unplanned = [each for each in workloads.values() if each not in program.plans]
        plans = program.plans | plan_all(unplanned, replace(program.options, tune=False))
        ours = {}
        for symbol, workload in workloads.items():
            largest = [each.high or _LARGE for each in workload.signature.symbols]
            parts = plans[workload].launches(workload, largest)
            ours[symbol] = [w.label for w, config in parts for _ in range(config.launch_count(w))]
        if PREPARE in mod:
            del mod[PREPARE]
        names = tvm_launches(mod)
        return [launch for name in names for launch in ours.get(name, [f"tvm:{name}"])]

    def __str__(self) -> str:
        sections = {
            "Offloaded to CUTLASS": self.offloaded,
            "Matmuls, attention and norms left to TVM": self.declined,
            "Other ops left to TVM": self.other_ops,
            "Fusions that were not made": self.unfused,
        }
        if self.weight_ops:
            advice = "bind `params` or use `compile_model` to run them once"
            sections[f"Ops on weights alone that run at each call ({advice})"] = self.weight_ops
        lines = []
        for title, entries in sections.items():
            lines.append(f"{title}: {len(entries) or 'none'}")
            lines += [f"  {count:4} x {entry}" for entry, count in Counter(entries).items()]
        tvms = sum(name.startswith("tvm:") for name in self.launches)
        return "\n".join(
            [*lines, f"Launches of a call: {len(self.launches)}, {tvms} of them TVM's"]
        )

    __repr__ = __str__


def explain(mod: tvm.IRModule) -> Report:
    """What `partition_for_cutlass` fused, and why anything was left to TVM."""
    return report_on(from_partitions(relax_ir.require_module(mod), Options.parse({})))


def report_on(program: Program) -> Report:
    report = Report(program)
    for name, function in program.functions.items():
        if name == PREPARE:
            continue
        declined = program.declined(name)
        report.declined += [why for fusion, why in declined if fusion == OFFLOAD]
        report.unfused += [f"{fusion}: {why}" for fusion, why in declined if fusion != OFFLOAD]
        has_reasons = any(fusion == OFFLOAD for fusion, _ in declined)
        varying: set[Node] = set()  # TVM computes the rest as it compiles, from constants.
        for node in (node for graph in function.graphs for node in graph.nodes()):
            is_variable = node.op == "leaf" and (
                isinstance(node.expr, relax.Var) or not node.is_fixed
            )
            if is_variable or not varying.isdisjoint(node.args):
                varying.add(node)
            if node.op == "kernel":
                ops = ", ".join(node.attrs.fused_ops)
                report.offloaded.append(f"cutlass.{node.describe()}: {ops}")
            elif is_anchor(node.op):
                report.declined += [] if has_reasons else [f"{node.describe()}: not partitioned"]
            elif node in varying and node.op not in ("leaf", "tuple", "item"):
                (report.weight_ops if node.is_fixed else report.other_ops).append(node.op)
        for value in function.opaque:
            if is_anchor(op := relax_ir.op_name(value)):
                reason = "a shape is unknown; R.match_cast can give it symbolic dimensions"
                report.declined.append(f"{relax_ir.describe(op, value.args)}: {reason}")
            elif op:
                report.other_ops.append(op)
    return report
