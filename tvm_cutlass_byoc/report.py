"""Says what a program offloads, what it leaves to TVM, and which fusions it does not make."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import tvm
from tvm import relax

from .backend.binding import runs_once
from .backend.calls import Lowered, with_external_calls
from .backend.lowering import tvm_launches
from .backend.outlining import from_partitions
from .graph import Node, relax_ir
from .options import Options
from .passes import Program
from .passes.program import DECLINED
from .patterns.partitioner import OFFLOAD
from .patterns.table import is_anchor
from .profiler import plan_all
from .workloads import Gemm, Workload

# Stands for the upper bound of a dynamic dimension that has none.
_LARGE = 1024
SLOW_PRODUCTS = "Products in fp32, on no tensor cores"
_PRODUCT_PATTERN = 4  # TVM's kOutEWiseFusable.
_HEAVY = {
    **dict.fromkeys(
        ("nn.conv1d", "nn.conv3d", *(f"nn.conv{rank}d_transpose" for rank in (1, 2, 3))),
        "its layout is tiled, or its filters have a dynamic size",
    ),
    "einsum": "its sizes cannot be read as those of matrix products",
    "nn.batch_norm": "it finds its own statistics, as in training",
    **dict.fromkeys(("nn.group_norm", "nn.instance_norm"), "it is not of whole images"),
}


@dataclass
class Report:
    """Each list has one entry for each call or op, in the order of the model."""

    _program: Program
    _lowered: Lowered | None = None
    offloaded: list[str] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)
    other_ops: list[str] = field(default_factory=list)
    weight_ops: list[str] = field(default_factory=list)
    unfused: list[str] = field(default_factory=list)
    slow_products: list[str] = field(default_factory=list)  # They use no tensor cores.

    @property
    def launches(self) -> list[str]:
        """The kernels of one call of each function, which for most models is `main` alone."""
        return [launch for each in self.launches_by_function.values() for launch in each]

    @cached_property
    def launches_by_function(self) -> dict[str, list[str]]:
        """The kernels of one call at the largest sizes: ours by label, and TVM's as `tvm:name`."""
        program = self._program
        mod, workloads = self._lowered or with_external_calls(program)
        mod = mod.clone()
        unplanned = [each for each in workloads.values() if each not in program.plans]
        plans = program.plans | plan_all(unplanned, replace(program.options, tune=False))
        ours = {}
        for symbol, workload in workloads.items():
            largest = [each.high or _LARGE for each in workload.signature.symbols]
            parts = plans[workload].launches(workload, largest)
            ours[symbol] = [w.label for w, config in parts for _ in range(config.launch_count(w))]
        for name in filter(runs_once, program.functions):
            del mod[name]
        return {
            function: [launch for name in names for launch in ours.get(name, [f"tvm:{name}"])]
            for function, names in tvm_launches(mod).items()
        }

    def __str__(self) -> str:
        sections = {
            "Offloaded to CUTLASS": self.offloaded,
            "Matmuls, attention and norms left to TVM": self.declined,
            "Other ops left to TVM": self.other_ops,
            "Fusions that were not made": self.unfused,
        }
        if self.weight_ops:
            advice = "bind `params`, or pass `lift_weights`, to run them once"
            sections[f"Ops on weights alone that run at each call ({advice})"] = self.weight_ops
        if self.slow_products:
            advice = "give a `dtype` or the option `float32`; `ToMixedPrecision` must come first"
            sections[f"{SLOW_PRODUCTS} ({advice})"] = self.slow_products
        lines = []
        for title, entries in sections.items():
            lines.append(f"{title}: {len(entries) or 'none'}")
            lines += [f"  {count:4} x {entry}" for entry, count in Counter(entries).items()]
        for name, launches in self.launches_by_function.items():
            call = "a call" if len(self.launches_by_function) == 1 else name
            tvms = sum(each.startswith("tvm:") for each in launches)
            lines.append(f"Launches of {call}: {len(launches)}, {tvms} of them TVM's")
        return "\n".join(lines)

    __repr__ = __str__


def explain(mod: tvm.IRModule) -> Report:
    """What `partition_for_cutlass` fused, and why anything was left to TVM."""
    return report_on(from_partitions(relax_ir.require_module(mod), Options.parse({})))


def report_on(program: Program, lowered: Lowered | None = None) -> Report:
    report = Report(program, lowered)
    for name, function in program.functions.items():
        if runs_once(name):
            continue
        declined = program.declined(name)
        report.declined += [why for fusion, why in declined if fusion == OFFLOAD]
        report.unfused += [f"{fusion}: {why}" for fusion, why in declined if fusion != OFFLOAD]
        if not (program.stages_run or DECLINED in function.source.attrs):
            report.unfused.append(f"all of ours: {name} has not been through PartitionForCutlass")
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
                report.slow_products += [node.describe()] * _is_slow(node.attrs, program)
            elif is_anchor(node.op):
                report.declined += [] if has_reasons else [f"{node.describe()}: not partitioned"]
            elif node in varying and (reason := _why_heavy(node, program.source)):
                report.declined.append(reason)
            elif node in varying and node.op not in ("leaf", "tuple", "item"):
                (report.weight_ops if node.is_fixed else report.other_ops).append(node.op)
        for value in function.opaque:
            if is_anchor(op := relax_ir.op_name(value)):
                reason = "a shape is unknown; R.match_cast can give it symbolic dimensions"
                report.declined.append(f"{relax_ir.describe(op, value.args)}: {reason}")
            elif op and not _reads_only_sizes(value):
                report.other_ops.append(op)
    return report


def _is_slow(workload: Workload, program: Program) -> bool:
    options = program.plans[workload].options if workload in program.plans else program.options
    is_wide = isinstance(workload, Gemm) and workload.a.dtype == "float32"
    return is_wide and options.float32 == "exact"


def _why_heavy(node: Node, mod: tvm.IRModule) -> str | None:
    """Names a product or a norm that no pattern starts from, with the reason."""
    if node.op == "call_tir" and (name := node.args[0].expr) in mod.get_global_vars():
        annotated = relax.transform.AnnotateTIROpPattern()(tvm.IRModule({name: mod[name]}))
        if annotated[name].attrs.get("op_pattern") != _PRODUCT_PATTERN:
            return None
        return f"{name.name_hint}: it is TIR already; run PartitionForCutlass before LegalizeOps"
    return f"{node.describe()}: {_HEAVY[node.op]}" if node.op in _HEAVY else None


def _reads_only_sizes(call: relax.Call) -> bool:
    """The checks of dynamic sizes do, on the host."""
    is_packed = relax_ir.op_name(call) == "call_pure_packed"
    return is_packed and not any(
        isinstance(x.ty, relax.TensorType) for x in relax_ir.operands(call)
    )
