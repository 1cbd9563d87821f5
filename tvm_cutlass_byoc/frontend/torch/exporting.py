"""A call becomes a `torch.export` graph with no side effects, of ops that have a converter."""

import contextlib
import copy
import io
import itertools
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ...errors import CutlassError
from ...workloads.mask import MASKED
from ..tracing.dimensions import is_static
from .calls import ModuleCall
from .composites import DECOMPOSITIONS, EvenBags
from .experts import experts_by_index
from .ops import converter_of
from .positions import KnownPositions, stateless_rope

_WRAPPED = "model"  # Export starts each weight's name with this.


class Unsupported(Exception):
    """What stops an import. The caller knows the remedy."""

    def __init__(self, message: str, node: torch.fx.Node | None = None) -> None:
        super().__init__(message)
        self.node = node  # The op that does not import, if it is one op.


class Stored(NamedTuple):
    """A parameter, a buffer or any other tensor that the module holds."""

    tensor: torch.Tensor
    name: str
    is_weight: bool  # Otherwise it is compiled in.


@dataclass(frozen=True)
class Trace:
    inputs: Sequence[torch.fx.Node]
    stored: Mapping[torch.fx.Node, Stored]
    calls: Sequence[torch.fx.Node]  # The outputs need just these calls, in this order.
    outputs: Sequence[torch.fx.Node]
    output_names: Sequence[str]


def own_copy(module: torch.nn.Module, device: torch.device | str = "cpu") -> torch.nn.Module:
    """A copy in eval mode, which shares the memory of the weights that are on `device` already."""
    shared = {}
    attributes = (value for part in module.modules() for value in vars(part).values())
    for tensor in itertools.chain(module.parameters(), module.buffers(), attributes):
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.is_meta:
            raise CutlassError("The module is on the meta device. Load its weights first.")
        with torch._C.DisableTorchFunctionSubclass():  # The copy's tensors are plain ones.
            view = tensor.detach().to(device)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        shared[id(tensor)] = torch.nn.Parameter(view, requires_grad=False) if is_parameter else view
    try:
        return copy.deepcopy(module, shared).eval()
    except (TypeError, RuntimeError) as error:
        raise CutlassError(
            f"Cannot copy the {type(module).__name__}: {error}. Remove that attribute from it."
        ) from error


def export(call: ModuleCall) -> Trace:
    output_names: list[str] = []

    class Flattened(torch.nn.Module):
        def forward(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            sizes: dict[Any, Any] = {}
            for declared, tensor in zip(call.inputs.values(), tensors, strict=True):
                for dim, size in zip(declared.shape, tensor.shape, strict=True):
                    torch._check(sizes.setdefault(dim, size) == size)
            with EvenBags(), KnownPositions():
                outputs = call.run(tensors)
            output_names[:] = outputs
            return tuple(outputs.values())

    flattened = Flattened()
    flattened.add_module(_WRAPPED, call.module)
    # Given ranges, export refuses many that it merely cannot prove. `guards` checks them instead.
    shapes = tuple(
        [Dim.STATIC if is_static(dim) else Dim.AUTO for dim in tensor.shape]
        for tensor in call.inputs.values()
    )
    try:
        with (
            torch.no_grad(),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            contextlib.redirect_stderr(io.StringIO()),  # A failed export prints its whole graph.
            # Until PyTorch 2.13, the size of a pool's result asked whether its stride divides.
            mock.patch.object(torch._meta_registrations, "div_rtn", operator.floordiv),
            stateless_rope(call.module),
            experts_by_index(call.module),
        ):
            program = torch.export.export(flattened, (call.samples(),), dynamic_shapes=(shapes,))
            trace = _read(program, output_names)
            _require_known_storage(program, trace, call)
            # This costs a second trace, so the ops of common models have converters of their own.
            if not all(map(converter_of, (node.target for node in trace.calls))) or any(
                map(_has_effects, program.graph.nodes)
            ):
                trace = _read(program.run_decompositions(decompositions()), output_names)
    except (Unsupported, CutlassError):
        raise
    except Exception as error:  # Whatever the model's own code raises.
        cause = "\n".join(str(error).strip().splitlines()[:3]) or type(error).__name__
        kind = type(call.module).__name__
        raise Unsupported(f"torch.export cannot trace {kind}: {cause}") from error
    if not trace.outputs:
        raise CutlassError("The model returns no tensor. Pass a module that returns one or more.")
    return trace


def _require_known_storage(program: ExportedProgram, trace: Trace, call: ModuleCall) -> None:
    """A trace's inputs are contiguous, and what is computed from one inherits its layout."""
    examples = zip(trace.inputs, call.inputs, call.examples, strict=True)
    sources = {n: name for n, name, x in examples if not x.is_contiguous() or x.storage_offset()}
    for node in program.graph.nodes if sources else ():
        if name := next(filter(None, map(sources.get, node.all_input_nodes)), None):
            if "as_strided" in str(node.target):
                raise Unsupported(
                    f"as_strided depends on the layout of the input {name!r}, whose example is a "
                    "strided view. A compiled model's inputs are contiguous."
                )
            sources[node] = name


def decompositions() -> dict[Any, Any]:
    """PyTorch's own spelling, in simpler ops, of each op that has no converter."""
    table = {**decomposition_table, **torch.export.default_decompositions().materialize()}
    table |= DECOMPOSITIONS
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable
        if not converter_of(op) and torch.Tag.nondeterministic_seeded not in op.tags
    }


def is_statistic(buffer: torch.Tensor) -> bool:
    """Whether a buffer differs among checkpoints. Fusions need the values of scalars and masks."""
    if not buffer.is_floating_point() or buffer.itemsize == 1 or buffer.ndim == 0:
        return False
    is_two_valued = (buffer == 0) | (buffer == 1) | (buffer <= MASKED)
    return buffer.ndim == 1 or buffer.shape[-1] == 1 or not is_two_valued.all()


def _has_effects(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _read(program: ExportedProgram, output_names: Sequence[str]) -> Trace:
    signature, graph = program.graph_signature, program.graph
    returned = zip(graph.output_node().args[0], signature.output_specs, strict=True)
    outputs = [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT]
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)

    tensors = {**program.state_dict, **program.constants}
    changed = {spec.target for spec in signature.output_specs}
    inputs, stored = [], {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif node in needed:
            name = spec.target.removeprefix(f"{_WRAPPED}.")
            if spec.target in changed:
                raise Unsupported(f"Each call changes {name}, but a compiled model has no state.")
            tensor = tensors[spec.target]
            is_saved = spec.kind == InputKind.BUFFER and spec.persistent
            is_weight = spec.kind == InputKind.PARAMETER or (is_saved and is_statistic(tensor))
            stored[node] = Stored(tensor, name, is_weight)
    calls = [node for node in graph.nodes if node in needed and node.op == "call_function"]
    return Trace(inputs, stored, calls, outputs, output_names)
