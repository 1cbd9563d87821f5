"""`torch.compile(model, backend="tvm_cutlass")`, for inference."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..errors import CutlassError
from ..options import Options
from .builds import check_options, gpu_of
from .graphs import Build, Declined, GraphSignature
from .splitting import has_heavy_op, split_round_unsupported_ops

_MOST_BUILDS = 8  # Of one graph: for other weights, other numbers or larger sizes.


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `compile_model`. Every `mode` gets a CUDA graph."""
    Options.without_quantize(check_options(options := dict(options or {})).to_dict())
    if not has_heavy_op(graph):
        return graph.forward
    if torch.get_float32_matmul_precision() != "highest":
        options.setdefault("float32", "tf32")
    return CompiledGraph(graph, options)


class CompiledGraph(torch.nn.Module):
    """It builds at a call, since only a call has the real weights and sizes."""

    def __init__(self, graph: fx.GraphModule, options: Mapping[str, Any], may_split: bool = True):
        super().__init__()
        self._eager: Callable[..., Any] = graph.forward
        self._signature, self._options, self._may_split = GraphSignature(graph), options, may_split
        self._builds: list[Build] = []
        self._instead: Callable[..., Any] | None = None

    def forward(self, *args: Any) -> Any:
        if self._instead:
            return self._instead(*args)
        for build in self._builds:
            if build.takes(args):
                # The weights are looked at while the GPU works.
                try:
                    outputs = build.run(args)
                except CutlassError:
                    if not build.is_stale(args):
                        raise
                else:
                    if not build.is_stale(args):
                        return outputs
        try:
            return self._build(args).run(args)
        except Declined as declined:
            self._instead = self._fall_back(str(declined), declined.is_an_op)
        return self._instead(*args)

    def _build(self, args: Sequence[Any]) -> Build:
        signature = self._signature
        weights, numbers = signature.weights(args), signature.numbers(args)
        earlier = [
            build
            for build in self._builds
            if build.numbers == numbers and all(map(operator.is_, build.weights, weights))
        ]
        self._builds = [build for build in self._builds if build not in earlier]
        if len(self._builds) >= _MOST_BUILDS:
            raise Declined(f"it was called with over {_MOST_BUILDS} sets of weights or numbers")
        try:
            gpu = gpu_of(signature.inputs(args)[0].device)
        except (CutlassError, IndexError) as error:
            raise Declined(str(error) if signature.inputs(args) else "it has no input") from None
        build = Build(signature, args, gpu, self._options, earlier[0].highs if earlier else {})
        self._builds.insert(0, build)
        return build

    def _fall_back(self, reason: str, is_an_op: bool) -> Callable[..., Any]:
        graph, names = self._signature.graph, list[str]()
        if is_an_op and self._may_split:
            graph, names = split_round_unsupported_ops(
                graph, lambda part: CompiledGraph(part, self._options, may_split=False)
            )
        what = f"runs {', '.join(names)}" if names else f"runs a whole graph: {reason.rstrip('.')}"
        warnings.warn(
            f"tvm_cutlass cannot compile all of this model. PyTorch {what}.", stacklevel=2
        )
        return graph.forward
