"""Speaks to native/session.cu. A model.so holds the session of the release that built it."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from ..errors import CutlassError
from . import arguments, context
from .manifest import SPECIAL_VALUES, Manifest, TensorSpec

Shapes = tuple[tuple[int, ...], ...]
Ranges = list[tuple[int, int]]
# The weights as arrays by name or, for a build that borrows them, what gives its tensors in order.
Held = Mapping[str, np.ndarray] | Callable[[], Sequence[Any]]

_OPEN = "tvm_cutlass_open_session"

tvm_ffi.register_error("CutlassError", CutlassError)


class CapturedGraph(NamedTuple):
    launch: tvm_ffi.Function
    collect: Callable[..., Any]  # It takes whether the call stays queued, and then the outputs.
    outputs: list[tuple[tuple[int, ...], str]]
    input_shapes: Shapes
    value_ranges: Ranges

    def try_launch(self, values: Sequence[Any]) -> bool:
        """Whether the graph took these as they are. If not, the checked way names any fault."""
        try:
            return not self.launch(*values)
        except (BufferError, RuntimeError):
            return False


def open_session(
    manifest: Manifest, library: tvm.runtime.Module, weights: Held, device: tvm.runtime.Device
) -> "Session":
    kinds = Session, _SecondSession, _FirstSession
    kind = next(x for x in kinds if library.implements_function(x.symbol, query_imports=True))
    return kind(manifest, library, weights, device)


class Session:
    symbol = f"{_OPEN}_3"

    def __init__(
        self,
        manifest: Manifest,
        library: tvm.runtime.Module,
        weights: Held,
        device: tvm.runtime.Device,
    ) -> None:
        self._manifest, self._device = manifest, device
        # The naive allocator frees at once, so weights that were only merged do not stay.
        self._vm = VirtualMachine(library, device, memory_cfg="naive")
        self._weights = self._prepared(weights)
        opener = library.get_function(self.symbol, query_imports=True)
        inputs = list(map(self._input, manifest.inputs, manifest.largest_shapes()))
        opened = self._open(functools.partial(opener, self._vm["main"], device), inputs)
        self._capture, self._overflowed = opened
        # CUDA fails a thread that synchronizes the device during a capture. The GIL holds them off.
        self._capture.release_gil = False

    def with_weights(self, weights: Held) -> "Session":
        """A copy that shares the native session's memory, and whose graphs read other weights."""
        session = copy.copy(self)
        session._weights = self._prepared(weights)
        return session

    def capture(self, shapes: Shapes) -> CapturedGraph:
        sizes = arguments.check_shapes(self._manifest, shapes)
        ranges = [arguments.value_range(spec, sizes) for spec in self._manifest.inputs]
        launch, collect, output_shapes = self._record(list(map(tvm_ffi.Shape, shapes)), ranges)
        dtypes = [spec.dtype for spec in self._manifest.outputs]
        outputs = list(zip(map(tuple, output_shapes), dtypes, strict=True))
        return CapturedGraph(launch, collect, outputs, shapes, ranges)

    def synchronize(self) -> Sequence[int]:
        """Waits for the queued calls, and gives what overflowed in them."""
        return self.overflowed(is_queued=True)

    def overflowed(self, is_queued: bool) -> Sequence[int]:
        """The places, among the inputs and then the outputs, of the tensors that overflowed.

        They are those of the call that has just waited, or those of all queued calls since this
        was last asked, for which it then waits.
        """
        return self._overflowed(is_queued) or ()

    def _prepared(self, weights: Held) -> Callable[[], Sequence[Any]]:
        if callable(weights):
            return lambda: list(map(tvm_ffi.from_dlpack, weights()))
        arrays = (weights[spec.name] for spec in self._manifest.weights)
        originals = [tvm.runtime.tensor(array, self._device) for array in arrays]
        prepared = self._vm["prepare_weights"](*originals) or []
        self._device.sync(tvm_ffi.get_raw_stream(self._device))
        return lambda: prepared

    def _input(self, spec: TensorSpec, shape: Sequence[int]) -> tuple[Any, ...]:
        reserved = 0 if self._manifest.grows else math.prod(shape)
        return spec.name, tvm_ffi.dtype(spec.dtype), reserved, bool(spec.index_range)

    def _open(self, opener: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
        watches = [(spec.limit or 0.0, 0) for spec in self._manifest.inputs]
        for spec in self._manifest.outputs:
            signs = sum(1 << SPECIAL_VALUES.index(value) for value in spec.overflow_shows_as)
            watches.append((float(ml_dtypes.finfo(spec.dtype).max) if signs else 0.0, signs))
        return opener(self._manifest.grows, inputs, watches)

    def _record(self, shapes: Sequence[tvm_ffi.Shape], ranges: Ranges) -> Sequence[Any]:
        return self._capture(shapes, ranges, self._weights())


class _SecondSession(Session):
    """The later session of format 1. It cannot tell an overflow from NaN among the inputs."""

    symbol = f"{_OPEN}_2"

    def overflowed(self, is_queued: bool) -> Sequence[int]:
        if found := self._overflowed(is_queued):
            warnings.warn(
                f"The output {self._manifest.outputs[found[0]].name!r} held NaN or inf, in this "
                "call or an earlier one. Unless an input did too, a value outgrew float16. "
                "Compile the model again, and such a call raises an error.",
                RuntimeWarning,
                stacklevel=1,
            )
        return ()

    def _input(self, spec: TensorSpec, shape: Sequence[int]) -> tuple[Any, ...]:
        *first, indexes = super()._input(spec, shape)
        return *first, *arguments.value_range(spec, {}), indexes

    def _open(self, opener: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
        specs = (*self._manifest.inputs, *self._manifest.outputs, *self._manifest.weights)
        has_halves = any(spec.dtype == "float16" for spec in specs)
        return opener(self._weights(), inputs, len(self._manifest.outputs) * has_halves)

    def _record(self, shapes: Sequence[tvm_ffi.Shape], *ranges: Ranges) -> Sequence[Any]:
        launch, collect, output_shapes = self._capture(shapes, *ranges)
        return launch, lambda _, *outputs: collect(*outputs), output_shapes


class _FirstSession(_SecondSession):
    """The earlier session of format 1. It does not look for overflow."""

    symbol = _OPEN

    def _open(self, opener: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
        return opener(self._weights(), inputs), None

    def synchronize(self) -> Sequence[int]:
        context.synchronize_device()
        return ()

    def overflowed(self, is_queued: bool) -> Sequence[int]:
        return ()

    def _record(self, shapes: Sequence[tvm_ffi.Shape], *_: Ranges) -> Sequence[Any]:
        return super()._record(shapes)
