"""One piece of an ATen graph. It builds at a call, since only a call has its weights and sizes."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ..build_cache import cached_model
from ..checking.first_call import require_close
from ..errors import CutlassError, Overflow
from ..frontend.torch import cutting
from ..frontend.torch.aten_graphs import IS_WEIGHT, ImportedGraph, picker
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
) -> Callable[[list[Any]], Any]:
    """What runs the graph on a list: a piece wherever one is worth it, and PyTorch between them."""
    left = cutting.cut(module, refused)
    return cutting.boxed(module, lambda part: _Piece(part, settings, refused, left).run)


class _Piece:
    def __init__(
        self, module: fx.GraphModule, settings: Settings, refused: Set[Any], left: Set[str]
    ) -> None:
        self.module, self.settings, self._refused, self._left = module, settings, refused, left
        self.nodes, self.highs = module.graph.find_nodes(op="placeholder"), dict(settings.highs)
        self.weights = picker([n for n, x in enumerate(self.nodes) if x.meta.get(IS_WEIGHT)])
        self.roots, self._views = cutting.split_views(module.graph)
        # Dynamo gives equal blocks one graph, so their weights' identities tell the builds apart.
        self.builds: dict[tuple[int, ...], _Build] = {}
        self._guesses = True  # Until a call brings other weights.
        self._failure: Declined | None = None
        self._instead: Callable[[list[Any]], Any] | None = None

    def run(self, args: Sequence[Any]) -> Any:
        if self._instead:
            return self._instead(list(args))
        # Comparing hundreds of weights takes a while, so a piece's only build starts before that.
        sole, early = next(iter(self.builds.values()), None) if self._guesses else None, None
        with contextlib.suppress(Declined):
            early = sole and sole.takes(args) and sole.run(args)
        weights, tally = self.weights(args), self.settings.tally
        owner, key = first_parameter(weights), tuple(map(id, weights))
        if sole is not (build := self.builds.get(key)):
            self._guesses, early = False, None
        try:
            if build is None or not (early or build.takes(args)):
                build = self._build(key, args)
                tally.built(owner, self._left)
            results = self._views.forward(early or build.run(args), args)
        except Unsupported as error:
            refused = {*self._refused, error.node and error.node.target}
            self._instead = in_pieces(self.module, self.settings, refused)
            return self._instead(list(args))
        except Declined as declined:
            tally.declined(owner, str(declined))
            return self.module.forward(*args)
        tally.compiled(owner)
        return results

    def _build(self, key: tuple[int, ...], args: Sequence[Any]) -> "_Build":
        if not all(x.numel() if torch.is_tensor(x) else x > 0 for x in args):
            raise Declined("one of its tensors is empty")
        if self._failure:
            raise Declined(*self._failure.args)
        self.builds.pop(key, None)
        # An error that PyTorch raises for these inputs is the caller's, and no fault of the build.
        expected = cutting.values_of(self.module, self.roots, args)
        try:
            self.builds[key] = build = _Build(self, key, args, expected)
        except Declined as declined:
            self._failure = Declined(*declined.args)
            raise
        return build


class _Build:
    """A piece for one set of weights, and for dynamic sizes up to some bounds."""

    def __init__(self, piece: _Piece, key: Any, args: Sequence[Any], expected: list[Any]) -> None:
        given, options = dict(zip(piece.nodes, args, strict=True)), dict(piece.settings.options)
        # A build ends with any of its weights, whose identity a new tensor may then take.
        builds, gpu = piece.builds, gpu_of(expected[0].device)
        self._ends = [weakref.ref(x, lambda _: builds.pop(key, None)) for x in piece.weights(args)]
        with declining():
            results = dict(zip(piece.roots, expected, strict=True))
            self._graph = graph = ImportedGraph(given, results, piece.settings.freezes, piece.highs)
            if options.get("quantize"):
                arrays = map(to_numpy, graph.inputs(args))
                options["calibration"] = [{f"input{n}": x for n, x in enumerate(arrays)}]
            lent: Any = [(weakref.ref(given[x]), order) for x, order in graph.borrowed.items()]
            held = lent and (lambda: [x().detach().permute(order) for x, order in lent])
            self._model = cached_model(graph.mod, graph.params, held or graph.params, gpu, options)
            if options.get("check", True):
                require_close(self._model.manifest, graph.mod, self.run(args), expected)
        del graph.mod, graph.params  # A snapshot now lives on the GPU.
        self.takes = graph.takes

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
