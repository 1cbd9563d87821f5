"""One piece of an ATen graph. It builds at a call, since only a call has its weights and sizes."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ..build_cache import cached_model
from ..checking.first_call import require_close
from ..errors import CutlassError, Overflow
from ..frontend.torch import cutting
from ..frontend.torch.aten_graphs import IS_CONSTANT, IS_WEIGHT, ImportedGraph
from ..frontend.torch.calls import to_numpy
from ..frontend.torch.exporting import Unsupported
from ..runtime.model import gpu_of
from .stats import Declined, Tally, declining


class Settings(NamedTuple):
    options: Mapping[str, Any]
    freezes: bool
    highs: Mapping[sympy.Expr, int]  # The ranges that the user gave.
    tally: Tally


def first_parameter(values: Iterable[Any]) -> torch.Tensor | None:
    return next((each for each in values if isinstance(each, torch.nn.Parameter)), None)


def in_pieces(
    module: fx.GraphModule, settings: Settings, refused: Set[Any] = frozenset()
) -> Callable[..., Any]:
    """What runs the graph: a piece wherever one is worth it, and PyTorch between them."""
    left = cutting.cut(module, refused)
    for node in module.graph.find_nodes(op="call_module"):
        piece = _Piece(module.get_submodule(node.target), settings, refused, left)
        for placeholder, source in zip(piece.nodes, node.args, strict=True):
            if source.op == "get_attr" or IS_CONSTANT in source.meta:
                placeholder.meta[IS_CONSTANT] = True
        module.add_submodule(node.target, piece)
    return module.forward


class _Piece(torch.nn.Module):
    def __init__(
        self, module: fx.GraphModule, settings: Settings, refused: Set[Any], left: Set[str]
    ) -> None:
        super().__init__()
        self.module, self.settings, self._refused, self._left = module, settings, refused, left
        self.nodes, self.highs = module.graph.find_nodes(op="placeholder"), dict(settings.highs)
        self._weights = [n for n, node in enumerate(self.nodes) if node.meta.get(IS_WEIGHT)]
        self.roots, self._views = cutting.split_views(module.graph)
        # Dynamo gives equal blocks one graph, so the weights tell their builds apart. A snapshot
        # belongs to its tensors, and a CUDA graph to its addresses.
        self.identify: Callable[[Any], int] = id if settings.freezes else torch.Tensor.data_ptr
        self._builds: dict[Hashable, _Build] = {}
        self._failure: Declined | None = None
        self._instead: Callable[..., Any] | None = None

    def forward(self, *args: Any) -> Any:
        if self._instead:
            return self._instead(*args)
        weights, tally = list(map(args.__getitem__, self._weights)), self.settings.tally
        owner, key = first_parameter(weights), tuple(map(self.identify, weights))
        try:
            if (build := self._builds.get(key)) is None or not build.takes(args, weights):
                build = self._build(key, args, weights)
                tally.built(owner, self._left)
            results = self._views.forward(build.run(args), args)
        except Unsupported as error:
            refused = {*self._refused, error.node and error.node.target}
            self._instead = in_pieces(self.module, self.settings, refused)
            return self._instead(*args)
        except Declined as declined:
            tally.declined(owner, str(declined))
            return self.module.forward(*args)
        tally.compiled(owner)
        return results

    def _build(self, key: Hashable, args: Sequence[Any], weights: Sequence[Any]) -> "_Build":
        if not all(x.numel() if torch.is_tensor(x) else x > 0 for x in args):
            raise Declined("one of its tensors is empty")
        if self._failure:
            raise Declined(*self._failure.args)
        self._builds = {k: x for k, x in self._builds.items() if k != key and x.is_current()}
        # An error that PyTorch raises for these inputs is the caller's, and no fault of the build.
        expected = cutting.values_of(self.module, self.roots, args)
        try:
            self._builds[key] = _Build(self, args, weights, expected)
        except Declined as declined:
            self._failure = Declined(*declined.args)
            raise
        return self._builds[key]


class _Build:
    """A piece for one set of weights, and for dynamic sizes up to some bounds."""

    def __init__(
        self, piece: _Piece, args: Sequence[Any], weights: Sequence[Any], expected: Sequence[Any]
    ) -> None:
        given, options = dict(zip(piece.nodes, args, strict=True)), dict(piece.settings.options)
        self._known = [(weakref.ref(each), piece.identify(each)) for each in weights]
        self._identify, gpu = piece.identify, gpu_of(expected[0].device)
        with declining():
            results = dict(zip(piece.roots, expected, strict=True))
            self._graph = graph = ImportedGraph(given, results, piece.settings.freezes, piece.highs)
            if options.get("quantize"):
                arrays = map(to_numpy, graph.inputs(args))
                options["calibration"] = [{f"input{n}": x for n, x in enumerate(arrays)}]
            lent: Any = [
                (weakref.ref(given[node]), order) for node, order in graph.borrowed.items()
            ]
            held = lent and (lambda: [x().detach().permute(order) for x, order in lent])
            self._model = cached_model(graph.mod, graph.params, held or graph.params, gpu, options)
            if options.get("check", True):
                require_close(self._model.manifest, graph.mod, self.run(args), expected)
        del graph.mod, graph.params  # A snapshot now lives on the GPU.

    def takes(self, args: Sequence[Any], weights: Sequence[torch.Tensor]) -> bool:
        """A new weight may have the identity or the address of one that is gone."""
        known = (ref() for ref, _ in self._known)
        return all(map(operator.is_, known, weights)) and self._graph.takes(args)

    def is_current(self) -> bool:
        return all((x := ref()) is not None and self._identify(x) == k for ref, k in self._known)

    def run(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """PyTorch gives its own error for a bad index, and its own values for an overflow."""
        try:
            outputs = self._model(*self._graph.inputs(args))
            if self._model.manifest.is_float8:
                self._model.synchronize()
        except Overflow as error:
            raise Declined("a value overflowed") from error
        except CutlassError as error:
            raise Declined("its build refused an input") from error
        return self._graph.results(outputs)
