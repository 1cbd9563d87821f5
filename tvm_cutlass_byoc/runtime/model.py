"""A compiled model, ready to call."""

import functools
import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tvm
import tvm_ffi

from ..errors import CutlassError
from . import arguments, tensors
from .context import Context, is_capturing
from .device import load_tvm_cuda, raise_if_out_of_memory, require_gpu
from .library import check_library, open_library
from .manifest import LIBRARY, WEIGHTS, Manifest
from .other_weights import Weights, fit_weights, other_weights
from .outputs import outputs_type
from .session import CapturedGraph, Held, Shapes, open_session
from .text import embedding, reranking
from .weights import read_weights

MAX_GRAPHS = 128


class Model:
    """Call it with its inputs, by name or in order, for a named tuple of new tensors."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        library: tvm.runtime.Module,
        weights: Held,
        device: int,
        source: Path | None,
    ) -> None:
        self.manifest = manifest
        self._folder, self._device = folder, tvm.cuda(device)
        self._input_names = tuple(spec.name for spec in manifest.inputs)
        names = tuple(spec.name for spec in manifest.outputs)
        self._output_names = names
        self._outputs = outputs_type(names)
        kinds = embedding.EmbeddingConfig, reranking.RerankingConfig
        self._text_files = {k: v for x in kinds for k, v in x.read_files(folder, manifest).items()}
        self._weights_file = source  # None if they came as arrays.
        self._lock, self._context = threading.Lock(), Context(device)
        self._graphs: dict[Shapes, CapturedGraph] = {}  # The most recently used is last.
        with self._context:
            self._session = self._context.run_tvm(
                lambda: open_session(manifest, library, weights, self._device)
            )
            self._graph: Any = None  # The graph of the last call.
            # These shapes allocate all the memory and load most kernels, so others start quickly.
            if not manifest.grows:
                self._select_graph(manifest.largest_shapes())
                self._select_graph(manifest.smallest_shapes())

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        values = arguments.bind(self.manifest, self._input_names, positional, named)
        return self._outputs._make(self._run(values))

    def synchronize(self) -> None:
        """Waits for the calls that are queued on the GPU, and raises if one of them overflowed."""
        with self._lock, self._context:
            overflowed = self._session.synchronize()
        if overflowed:
            raise arguments.refuse_overflow(self.manifest, overflowed, "a queued call")

    def encode(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        task: Literal["query", "document"] | None = None,
    ) -> np.ndarray:
        """A float32 vector for each text, in order, as sentence-transformers' `encode` gives.

        The model must have been compiled from one of its checkpoints.
        """
        embedder = self._embedder
        prompt, width = embedder.prompt(prompt_name, prompt), embedder.kept_width(truncate_dim)
        if isinstance(texts, str):
            vectors = embedder.rows(self._embed, [texts], prompt, task)[0, :width]
        else:
            vectors = embedder.rows(self._embed, texts, prompt, task, width)
        if normalize_embeddings:
            vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
        return vectors

    def encode_query(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        **settings: Any,
    ) -> np.ndarray:
        """As `encode`, with the model's prompt and length limit for queries."""
        prompt = self._embedder.prompt(prompt_name, prompt, "query")
        return self.encode(texts, prompt=prompt, task="query", **settings)

    def encode_document(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        **settings: Any,
    ) -> np.ndarray:
        """As `encode`, with the model's prompt and length limit for documents."""
        prompt = self._embedder.prompt(prompt_name, prompt, "document")
        return self.encode(texts, prompt=prompt, task="document", **settings)

    def predict(
        self,
        pairs: Iterable[Sequence[str]] | Sequence[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        *,
        apply_softmax: bool = False,
    ) -> np.ndarray:
        """A float32 score for each pair of texts, in order, as a `CrossEncoder`'s `predict` gives.

        The model must have been compiled from one.
        """
        prompt = self._reranker.prompt(prompt_name, prompt)
        return self._reranker.scores(self._classify, pairs, prompt, apply_softmax)

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[dict[str, Any]]:
        """The `corpus_id` and `score` of each document, best first, and its `text` if asked."""
        prompt = self._reranker.prompt(prompt_name, prompt)
        ranking = self._reranker.ranking(self._classify, query, documents, prompt, top_k)
        for each in () if return_documents else ranking:
            del each["text"]
        return ranking

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the same folder."""
        if self._weights_file is None:
            raise CutlassError(
                "A model pickles as its folder, and this one's weights came as arrays. "
                "Save them as a safetensors file, and load it with that."
            )
        place = self._folder, self._weights_file, self._device.index
        return _reload, (*place, self.manifest.library_sha256)

    def _with_weights(self, weights: Held) -> "Model":
        """A model of other weights that shares this one's memory, and takes turns with it."""
        other = object.__new__(Model)
        with self._lock, self._context:
            session = self._context.run_tvm(lambda: self._session.with_weights(weights))
        vars(other).update(vars(self), _session=session, _graph=None, _graphs={})
        other._context, other._weights_file = Context(self._device.index), None
        return other

    @functools.cached_property
    def _embedder(self) -> embedding.Embedder:
        return embedding.Embedder(self._folder, self.manifest, self._text_files)

    @functools.cached_property
    def _reranker(self) -> reranking.Reranker:
        return reranking.Reranker(self._folder, self.manifest, self._text_files)

    def _embed(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._output(embedding.OUTPUT, inputs)

    def _classify(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._output(reranking.OUTPUT, inputs)

    def _output(self, name: str, inputs: Sequence[np.ndarray]) -> np.ndarray:
        only = self._output_names.index(name)
        return self._run(inputs, only)[only]

    def _run(self, values: Sequence[Any], only: int | None = None) -> Sequence[Any]:
        """With `only`, the other outputs are not copied, and are None."""
        with self._lock, self._context:
            # The GPU idles until the launch, so the usual call starts before Python looks at it.
            started = self._graph and tensors.are_torch(values) and self._graph.try_launch(values)
            caller = tensors.caller_of(values, self._device, self.manifest.outputs)
            if not started:
                inputs = self._launch(values, caller)  # noqa: F841 (the GPU has yet to read them)
            graph = self._graph
            # From here on the GPU is at work, and the host's time is hidden.
            try:
                made = [
                    caller.empty(*each) if only in (None, number) else (None, None)
                    for number, each in enumerate(graph.outputs)
                ]
                outputs, views = zip(*made, strict=True)
            except (RuntimeError, MemoryError) as error:
                raise_if_out_of_memory(error)
                raise
            refusal = graph.collect(is_queued := caller.is_queued, *views)
            results = caller.finish(outputs)
            overflowed = () if is_queued else self._session.overflowed(is_queued)
        if refusal is not None:
            index, position, value = refusal
            spec, shape = self.manifest.inputs[index], graph.input_shapes[index]
            raise arguments.refuse_value(spec, shape, graph.value_ranges[index], position, value)
        if overflowed:
            outputs = self._outputs._make(results)
            raise arguments.refuse_overflow(self.manifest, overflowed, "this call", outputs)
        return results

    def __del__(self) -> None:
        if hasattr(self, "_graph"):
            with self._context:  # Freeing memory sets the device too.
                overflowed = self._session.overflowed(is_queued=True)
                del self._graph, self._graphs, self._session
            if overflowed:  # Nothing is left to raise from.
                error = arguments.refuse_overflow(self.manifest, overflowed, "a queued call")
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)

    def _launch(self, values: Sequence[Any], caller: tensors.Caller) -> list[Any]:
        stream = caller.stream()
        # Checked first, because making the graph of a new shape would break the caller's capture.
        if is_capturing(stream):
            raise CutlassError(
                "A loaded model replays a CUDA graph of its own, and cannot be captured in "
                "another. Call it outside the capture."
            )
        pairs = zip(self._input_names, values, strict=True)
        inputs = [tensors.as_tensor(name, value, stream) for name, value in pairs]
        self._select_graph(tuple([tuple(tensor.shape) for tensor in inputs]))
        with tvm_ffi.use_raw_stream(self._device, stream):
            declined = self._graph.launch(*inputs)
        assert not declined
        return inputs

    def _select_graph(self, shapes: Shapes) -> None:
        graph = self._graphs.pop(shapes, None)
        graph = graph or self._context.run_tvm(lambda: self._session.capture(shapes))
        self._graph = self._graphs[shapes] = graph
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]


def load(
    folder: str | os.PathLike[str],
    *,
    weights: Weights | str | os.PathLike[str] | None = None,
    device: int = 0,
) -> Model:
    """Load what `compile_model` wrote onto GPU `device`.

    `weights`, a frontend's `params` or a safetensors file, replaces the folder's own.
    """
    folder = Path(folder).expanduser().absolute()
    file = None
    if not isinstance(weights, Mapping):
        file = weights = Path(weights).expanduser().absolute() if weights else folder / WEIGHTS
    # A compile may replace the model while it is read. Its manifest then changes too.
    while True:
        manifest = Manifest.read(folder)
        try:
            library, arrays = _read(folder, manifest, weights, device)
        except CutlassError:
            if Manifest.read(folder) == manifest:
                raise
        else:
            if Manifest.read(folder) == manifest:
                break
    return _model(folder, manifest, library, arrays, device, file)


def load_with(folder: Path, weights: Held, device: int) -> Model:
    """For a folder with no weights of its own. The caller has checked it, and that these fit."""
    manifest = Manifest.read(folder)
    require_gpu(device, manifest.sm, manifest.nvcc)
    load_tvm_cuda()
    return _model(folder, manifest, open_library(folder / LIBRARY), weights, device, None)


def gpu_of(device: Any) -> int:
    """The GPU that runs a model whose PyTorch tensors are on `device`. Raises if there is none."""
    require_gpu(index := (device.index or 0) if device.type == "cuda" else 0)
    return index


def _model(*arguments: Any) -> Model:
    try:
        return Model(*arguments)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def _reload(folder: Path, weights: Path, device: int, library_sha256: str) -> Model:
    model = load(folder, weights=weights, device=device)
    if model.manifest.library_sha256 != library_sha256:
        raise CutlassError(f"{folder} holds another model than the one that was pickled. Load it.")
    return model


def _read(
    folder: Path, manifest: Manifest, weights: Weights | Path, device: int
) -> tuple[tvm.runtime.Module, Weights]:
    check_library(folder / LIBRARY, manifest.library_sha256)
    require_gpu(device, manifest.sm, manifest.nvcc)
    source = weights if isinstance(weights, Path) else "the `weights` argument"
    weights = read_weights(weights) if isinstance(weights, Path) else weights
    # A transformer's own file never holds the layers that sentence-transformers puts after it.
    head = [spec.name for spec in manifest.weights if spec.name.startswith(f"{embedding.HEAD}.")]
    if head and weights.keys().isdisjoint(head):
        raise CutlassError(
            f"{source} lacks {head[0]}, which follows the transformer. "
            "Pass the params of from_huggingface for the whole checkpoint."
        )
    if source == folder / WEIGHTS:
        weights = fit_weights(manifest.weights, weights, source, manifest.compiled_in)
    else:
        weights = other_weights(manifest, weights, source, lambda: read_weights(folder / WEIGHTS))
    load_tvm_cuda()
    return open_library(folder / LIBRARY), weights
