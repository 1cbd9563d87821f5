"""A module on its way through the stages."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import tvm
from tvm import relax

from .. import patterns
from ..graph import Function, Graph, Node, is_offloaded, relax_ir
from ..graph.ops import under
from ..kernels import Config, Plan
from ..options import Options
from ..patterns.partitioner import Body
from ..runtime.manifest import Recipe
from ..workloads import Workload
from .fuse.pads import spell_pads
from .fuse.shuffles import look_up_rows
from .fuse.windowed_norms import reopen_norms

# An attribute of a function: each fusion that was not made in it, and why.
DECLINED = "cutlass.declined"
TRANSFORM_PARAMS = "_transform_params"  # TVM ends the name of a function on weights so.


@dataclass(frozen=True)
class Call:
    workload: Workload
    tensors: tuple[Hashable, ...]  # A name for each buffer. Equal names are the same memory.


class Program:
    """Each Relax function as graphs. Once it is partitioned, each `kernel` node is a call."""

    def __init__(
        self, mod: tvm.IRModule, options: Options, packs: bool = False, may_pack: bool = False
    ) -> None:
        """With `packs` it must drop its padding, and with `may_pack` it does so if it can."""
        self.source, self.options, self.packs, self.may_pack = mod, options, packs, may_pack
        self.functions = {
            str(name.name_hint): Function(function)
            for name, function in relax_ir.functions(mod)
            if not is_offloaded(function)
        }
        self.stages_run = 0
        self.recipe: Recipe | None = None  # With one, dense layers run in fp8.
        self.bodies: dict[Graph, dict[Workload, Body]] = {}
        self.preparers: dict[str, str] = {}  # The function that prepares each one's weights.
        self.plans: dict[Workload, Plan] = {}

    def graphs(self) -> Iterator[Graph]:
        return (graph for function in self.functions.values() for graph in function.graphs)

    def partition(self) -> None:
        for graph in self.graphs():
            self.bodies[graph] = patterns.partition(graph, self.packs or self.may_pack)

    def sweep(self) -> None:
        """Work on weights runs once, and is not worth the time that its kernels take to compile."""
        for name, function in self.functions.items():
            if name not in self.preparers.values() and not name.endswith(TRANSFORM_PARAMS):
                for graph in (graph for graph in function.graphs if not graph.is_mutable):
                    spell_pads(graph)
                    look_up_rows(graph)
                    reopen_norms(graph, self.bodies[graph])
                    # Packing adds small ops, whose launches overlap only if they are ours.
                    patterns.sweep(graph, self.bodies[graph], self.packs or self.may_pack)

    def replace_kernels(
        self, change: Callable[[Graph, Node], Node], graphs: Iterable[Graph] | None = None
    ) -> None:
        for graph in graphs or self.graphs():
            kernels = (node for node in graph.nodes() if node.op == "kernel")
            graph.substitute(
                {node: new for node in kernels if (new := change(graph, node)) is not node}
            )

    def calls(self, *functions: str) -> list[Call]:
        """The calls of these functions, or of all, in order. What TVM computes is an input."""
        graphs = (g for name in functions or self.functions for g in self.functions[name].graphs)
        nodes = (node for graph in graphs for node in graph.nodes() if node.op == "kernel")
        return [Call(node.attrs, tensors_of(node)) for node in nodes]

    def launches(self, function: str, sizes: Mapping[str, int]) -> list[tuple[Workload, Config]]:
        """The static workloads that a function runs at these sizes, each with its kernel."""
        calls = [call.workload for call in self.calls(function)]
        found = {w: self.plans[w].launches(w, w.signature.values(sizes)) for w in set(calls)}
        return [launch for workload in calls for launch in found[workload]]

    def declined(self, function: str) -> list[tuple[str, str]]:
        """Each fusion that was not made, and why."""
        earlier = self.functions[function].source.attrs.get(DECLINED, ())
        graphs = self.functions[function].graphs
        found = ((fusion, why) for graph in graphs for (fusion, _), why in graph.declined.items())
        return [*((str(fusion), str(why)) for fusion, why in earlier), *found]

    def to_relax(self) -> tvm.IRModule:
        mod = self.source.clone()
        for name, function in self.functions.items():
            mod[name] = function.to_relax()
            if name not in self.source:  # It shares its parameters with another function.
                mod[name] = relax.utils.copy_with_new_vars(mod[name])
        return mod


def tensors_of(kernel: Node) -> tuple[Hashable, ...]:
    """A name for each buffer of a kernel node. A result is its node and its number."""

    def name(argument: Node) -> Hashable:
        source = under(argument, *relax_ir.RESHAPES)
        if source.op == "item":
            return source.args[0], source.expr.index
        return (source, 0) if source.op == "kernel" else source

    results = range(len(kernel.attrs.signature.buffers) - len(kernel.args))
    return (*map(name, kernel.args), *((kernel, number) for number in results))
