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

from ..errors import CutlassError, Overflow
from . import arguments, tensors
from .context import Context, is_capturing
from .device import load_tvm_cuda, raise_if_out_of_memory, require_gpu
from .format_1 import OlderSession
from .library import check_library, open_library
from .manifest import LIBRARY, WEIGHTS, Manifest
from .other_weights import Weights, fit_weights, other_weights
from .outputs import outputs_type
from .packed import PackedInputs
from .session import Held, open_session
from .text import embedding, reranking
from .weights import read_weights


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
        # The number of the last call's graph, and the shape and dtype of each of its outputs.
        self._graph: tuple[int, list[tuple[tuple[int, ...], str]]] = 0, []

        def opened() -> Any:
            if manifest.format_version == 1 and isinstance(weights, Mapping):
                return OlderSession(manifest, library, weights, self._device)
            return open_session(manifest, library, weights, device)

        with self._context:
            self._session = self._context.run_tvm(opened)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        values = arguments.bind(self.manifest, self._input_names, positional, named)
        return self._outputs._make(self._run(values))

    def synchronize(self) -> None:
        """Waits for the calls that are queued on the GPU, and raises if one of them overflowed."""
        with self._lock, self._context:
            self._session.synchronize()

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
        vars(other).update(vars(self), _session=session, _graph=(0, []))
        other._context, other._weights_file = Context(self._device.index), None
        return other

    @functools.cached_property
    def _embedder(self) -> embedding.Embedder:
        return embedding.Embedder(self._folder, self.manifest, self._text_files)

    @functools.cached_property
    def _reranker(self) -> reranking.Reranker:
        return reranking.Reranker(self._folder, self.manifest, self._text_files)

    def _embed(self, inputs: PackedInputs) -> np.ndarray:
        return self._output(embedding.OUTPUT, inputs)

    def _classify(self, inputs: PackedInputs) -> np.ndarray:
        return self._output(reranking.OUTPUT, inputs)

    def _output(self, name: str, inputs: PackedInputs) -> np.ndarray:
        only = self._output_names.index(name)
        if self.manifest.format_version == 1:
            return self._run(inputs.padded(), only)[only]
        return self._run(list(inputs.blocks), only, inputs.shape)[only]

    def _run(
        self, values: Sequence[Any], only: int | None = None, padded: tuple[int, ...] = ()
    ) -> Sequence[Any]:
        """With `only`, the other outputs are not copied, and are None.

        With `padded`, the values are the blocks of `PackedInputs` of that shape.
        """
        with self._lock, self._context:
            # The GPU idles until the launch, so the usual call starts before Python looks at it.
            number = tensors.are_torch(values) and self._try_launch(values)
            caller = tensors.caller_of(values, self._device, self.manifest.outputs)
            if not number:
                # The inputs are held, since the GPU has yet to read them.
                number, _inputs = self._launch(values, caller, padded)
            # From here on the GPU is at work, and the host's time is hidden.
            if number != self._graph[0]:
                pairs = zip(self._session.output_shapes(), self.manifest.outputs, strict=True)
                self._graph = number, [(tuple(shape), spec.dtype) for shape, spec in pairs]
            try:
                made = [
                    caller.empty(*each) if only in (None, place) else (None, None)
                    for place, each in enumerate(self._graph[1])
                ]
                outputs, views = zip(*made, strict=True)
            except (RuntimeError, MemoryError) as error:
                raise_if_out_of_memory(error)
                raise
            try:
                self._session.collect(caller.is_queued, *views)
            except Overflow as error:
                raise Overflow(str(error), self._outputs._make(caller.finish(outputs))) from None
            return caller.finish(outputs)

    def __del__(self) -> None:
        if hasattr(self, "_session"):
            with self._context:  # Freeing memory sets the device too.
                try:
                    self._session.report_overflow()
                except Overflow as error:  # Nothing is left to raise from.
                    warnings.warn(str(error), RuntimeWarning, stacklevel=2)
                finally:
                    del self._session

    def _try_launch(self, values: Sequence[Any]) -> int:
        """If no graph takes these as they are, the checked way names any fault."""
        try:
            return self._session.launch(*values)
        except (BufferError, RuntimeError):
            return 0

    def _launch(
        self, values: Sequence[Any], caller: tensors.Caller, padded: tuple[int, ...]
    ) -> tuple[int, list[Any]]:
        stream = caller.stream()
        # Checked first, because making the graph of a new shape would break the caller's capture.
        if is_capturing(stream):
            raise CutlassError(
                "A loaded model replays a CUDA graph of its own, and cannot be captured in "
                "another. Call it outside the capture."
            )
        pairs = zip(self._input_names, values, strict=True)
        inputs = [tensors.as_tensor(name, value, stream) for name, value in pairs]
        launch = self._session.launch_packed if padded else self._session.launch
        with tvm_ffi.use_raw_stream(self._device, stream):
            if not (number := launch(*padded, *inputs)):
                shapes = tuple([padded or tuple(tensor.shape) for tensor in inputs])
                self._context.run_tvm(lambda: self._session.capture(shapes))
                number = launch(*padded, *inputs)
        assert number
        return number, inputs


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
            model = _model(
                folder, manifest, *_read(folder, manifest, weights, device), device, file
            )
        except CutlassError:
            if Manifest.read(folder) == manifest:
                raise
        else:
            if Manifest.read(folder) == manifest:
                return model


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
) -> tuple[tvm.runtime.Module, Weights | Path]:
    check_library(folder / LIBRARY, manifest.library_sha256)
    require_gpu(device, manifest.sm, manifest.nvcc)
    if weights != folder / WEIGHTS or manifest.format_version == 1:
        weights = _fitted(folder, manifest, weights)
    load_tvm_cuda()
    return open_library(folder / LIBRARY), weights


def _fitted(folder: Path, manifest: Manifest, weights: Weights | Path) -> Weights:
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
        return fit_weights(manifest.weights, weights, source, manifest.compiled_in)
    return other_weights(manifest, weights, source, lambda: read_weights(folder / WEIGHTS))
