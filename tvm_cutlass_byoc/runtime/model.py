"""A compiled model, ready to call."""

import functools
import math
import os
import re
import threading
from collections import namedtuple
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from ..errors import CutlassError
from . import arguments, tensors
from .device import load_tvm_cuda, raise_if_out_of_memory, require_gpu
from .library import open_library, sha256_of
from .manifest import LIBRARY, WEIGHTS, Manifest
from .weights import check_weights, read_weights

MAX_GRAPHS = 128

Shapes = tuple[tuple[int, ...], ...]
Weights = Mapping[str, np.ndarray]

tvm_ffi.register_error("CutlassError", CutlassError)


class _Graph(NamedTuple):
    launch: tvm_ffi.Function
    collect: tvm_ffi.Function
    outputs: list[tuple[tuple[int, ...], str]]

    def try_launch(self, values: Sequence[Any]) -> bool:
        """Whether the graph took these as they are. If not, the checked way names any fault."""
        try:
            return not self.launch(*values)
        except (BufferError, RuntimeError):
            return False


class Model:
    """Call it with its inputs, by name or in order, for a named tuple of new tensors."""

    def __init__(
        self,
        manifest: Manifest,
        library: tvm.runtime.Module,
        weights: Weights,
        device: tvm.runtime.Device,
    ) -> None:
        self.manifest = manifest
        self._device = device
        self._input_names = tuple(spec.name for spec in manifest.inputs)
        fields = [re.sub(r"\W", "_", spec.name, flags=re.ASCII) for spec in manifest.outputs]
        self._outputs: Any = namedtuple("Outputs", fields, rename=True)  # type: ignore[misc]
        self._lock = threading.Lock()

        lowest, highest = (
            manifest.input_shapes({name: ends[end] for name, ends in manifest.dimensions.items()})
            for end in (0, 1)
        )
        capture = _open_session(manifest, library, weights, device, highest)
        self._graph_for = functools.lru_cache(MAX_GRAPHS)(
            functools.partial(_capture, capture, manifest)
        )
        # These allocate all the memory and load most kernels, so that a new shape starts quickly.
        self._graph_for(highest)
        self._last_graph = self._graph_for(lowest)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        values = arguments.bind(self._input_names, positional, named)
        with self._lock:
            # The GPU idles until the launch, so the usual call starts before Python looks at it.
            started = tensors.are_torch(values) and self._last_graph.try_launch(values)
            inputs = list(map(tensors.as_tensor, self._input_names, values))
            shapes = tuple([tensor.shape for tensor in inputs])
            if not started:
                self._last_graph = self._graph_for(shapes)
                declined = self._last_graph.launch(*inputs)
                assert not declined
            graph = self._last_graph
            # From here on the GPU is at work, and the host's time is hidden.
            allocate = tensors.allocator_for(inputs, self._device)
            try:
                outputs, views = zip(*[allocate(*output) for output in graph.outputs], strict=True)
            except RuntimeError as error:
                raise_if_out_of_memory(error)
                raise
            refusal = graph.collect(*views)
        if refusal is not None:
            index, position, value = refusal
            raise arguments.refuse_value(
                self.manifest.inputs[index], shapes[index], position, value
            )
        return self._outputs._make(outputs)


def load(
    folder: str | os.PathLike[str],
    *,
    weights: Weights | str | os.PathLike[str] | None = None,
    device: int = 0,
) -> Model:
    """Load what `compile_model` wrote onto GPU `device`.

    `weights`, a frontend's `params` or a safetensors file, replaces the folder's own.
    """
    folder = Path(folder).expanduser()
    manifest = Manifest.read(folder)
    if not (folder / LIBRARY).is_file() or sha256_of(folder / LIBRARY) != manifest.library_sha256:
        raise CutlassError(
            f"{folder / LIBRARY} is missing, truncated or from another build. "
            "Copy the whole folder again, or compile the model again."
        )
    require_gpu(device, manifest.sm)
    source: object = "the `weights` argument"
    if not isinstance(weights, Mapping):
        source = Path(weights).expanduser() if weights else folder / WEIGHTS
        weights = read_weights(source)
    check_weights(manifest.weights, weights, source)
    load_tvm_cuda()
    try:
        return Model(manifest, open_library(folder / LIBRARY), weights, tvm.cuda(device))
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def _open_session(
    manifest: Manifest,
    library: tvm.runtime.Module,
    weights: Weights,
    device: tvm.runtime.Device,
    largest: Shapes,
) -> tvm_ffi.Function:
    # The naive allocator frees at once, so weights that were only merged or transposed do not stay.
    vm = VirtualMachine(library, device, memory_cfg="naive")
    originals = [tvm.runtime.tensor(weights[spec.name], device) for spec in manifest.weights]
    prepared = vm["prepare_weights"](*originals)
    device.sync(tvm_ffi.get_raw_stream(device))
    inputs = [
        (
            s.name,
            tvm_ffi.dtype(s.dtype),
            math.prod(shape),
            *arguments.value_range(s),
            bool(s.index_range),
        )
        for s, shape in zip(manifest.inputs, largest, strict=True)
    ]
    open_session = library.get_function("tvm_cutlass_open_session", query_imports=True)
    capture = open_session(vm["main"], device, prepared or [], inputs)
    # CUDA fails any thread that synchronizes the device during a capture. The GIL holds them off.
    capture.release_gil = False
    return capture


def _capture(capture: tvm_ffi.Function, manifest: Manifest, shapes: Shapes) -> _Graph:
    arguments.check_shapes(manifest, shapes)
    launch, collect, output_shapes = capture([tvm_ffi.Shape(tuple(shape)) for shape in shapes])
    dtypes = [spec.dtype for spec in manifest.outputs]
    return _Graph(launch, collect, list(zip(map(tuple, output_shapes), dtypes, strict=True)))
