"""`torch.compile(model, backend="tvm_cutlass")`, for inference.

AOTAutograd makes Dynamo's graph functional ATen, and restores its aliases, mutations and effects.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config as inductor  # Inductor's `freezing` has no other name.

# No public switch keeps AOTAutograd from expanding a composite op. torch.export uses this one.
from torch.export.exported_program import _override_composite_implicit_decomp

from ..build_cache import check_options
from ..errors import CutlassError
from ..frontend.torch.aten_graphs import IS_WEIGHT
from ..frontend.torch.exporting import decompositions
from ..frontend.tracing.inputs import checked
from .pieces import Settings, first_parameter, in_pieces
from .stats import Tally

_aten = torch.ops.aten
# Expanded, these become one backend's op with padding round it, or many small steps.
_KEPT_WHOLE = (
    *(_aten.scaled_dot_product_attention, _aten.linear, _aten.matmul),
    *(_aten.layer_norm, _aten.rms_norm, _aten.group_norm),
)
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `freezing`, `shapes` and those of `compile_model`. Every `mode` is alike."""
    settings = _settings(graph, dict(options or {}))
    traced: list[Any] = []
    fx.node.map_aggregate([x.meta.get("example_value") for x in graph.graph.nodes], traced.append)
    if any(getattr(each, "grad_fn", None) for each in traced):
        return _in_pytorch(graph, settings.tally, "it needs gradients, outside torch.no_grad()")

    def compile_aten(aten: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        _mark_weights(aten.graph)
        run: Any = functools.partial(in_pieces(aten, settings))
        run._boxed_call = True  # `make_boxed_func` sets this, but unpacks the list again.
        return run

    whole = {op.default: lambda *_, **__: NotImplemented for op in _KEPT_WHOLE}
    compiler = aot_autograd(fw_compiler=compile_aten, decompositions=decompositions())
    with _override_composite_implicit_decomp(whole):
        return compiler(graph, example_inputs)


def _settings(graph: fx.GraphModule, options: dict[str, Any]) -> Settings:
    freezes, shapes = options.pop("freezing", inductor.freezing), options.pop("shapes", None)
    if check_options(options).quantize and not freezes:
        raise CutlassError('Weights in fp8 are a snapshot. Pass options={"freezing": True} too.')
    if "calibration" in options:
        raise CutlassError("torch.compile calibrates on its first call. Leave calibration out.")
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        options.setdefault("float32", "tf32")
    ranges = {}
    for name, sizes in checked(shapes, list(shapes or ())).items():
        # Dynamo names a placeholder after the way to it, as in L_kwargs_input_ids_.
        for node in graph.graph.find_nodes(op="placeholder"):
            if re.fullmatch(rf"L_(kwargs_)?{re.escape(name)}_", node.target):
                for size, given in zip(node.meta["example_value"].shape, sizes, strict=False):
                    if isinstance(size, torch.SymInt) and given:
                        ranges[size.node.expr] = given if isinstance(given, int) else given[1]
    traces = (node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
    places = _FRAME.findall("\n".join(set(traces)))
    return Settings(options, bool(freezes), ranges, Tally("a graph of torch.compile", places))


def _mark_weights(graph: fx.Graph) -> None:
    """Weights are the parameters and buffers that the graph does not write."""
    # Inductor's freezing reads the same record, which has no public name.
    record = torch._guards.TracingContext.get().fw_metadata
    placeholders = graph.find_nodes(op="placeholder")
    for place in () if record.tokens else record.static_input_indices:
        placeholders[place].meta[IS_WEIGHT] = not record.input_info[place].mutates_data


def _in_pytorch(graph: fx.GraphModule, tally: Tally, reason: str) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        tally.declined(first_parameter((*args, *graph.parameters())), reason)
        return graph.forward(*args)

    return run
