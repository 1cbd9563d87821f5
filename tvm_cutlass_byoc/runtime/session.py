"""Speaks to native/model.h. A model.so holds the runtime of the release that built it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ..errors import CutlassError, Overflow
from .manifest import Manifest

Shapes = tuple[tuple[int, ...], ...]
# The weights: as their file, as arrays by name or, for a build that borrows them, as what gives
# its tensors in order.
Held = Path | Mapping[str, np.ndarray] | Callable[[], Sequence[Any]]

OPEN = "tvm_cutlass_open_model"
_OVERFLOW, _FAILED = 4, 8  # Values of tvm_cutlass_status, of which the second is the last.

for _status in range(1, _FAILED + 1):
    tvm_ffi.register_error(
        f"CutlassError{_status}", Overflow if _status == _OVERFLOW else CutlassError
    )


class Session:
    """A call is `launch(*inputs)` and then `collect(is_queued, *outputs)`.

    `launch` gives the number of its graph, or 0 if those shapes need a `capture` first.
    `launch_packed(height, width, *blocks)` does so for `PackedInputs`.
    """

    def __init__(self, manifest: Manifest, opener: Callable[[Any], Any], weights: Held) -> None:
        self._manifest, self._borrowed = manifest, weights if callable(weights) else None
        source: Any = None
        if isinstance(weights, Path):
            source = os.fsencode(weights)
        elif isinstance(weights, Mapping):
            dense = [np.ascontiguousarray(weights[spec.name]) for spec in manifest.weights]
            source = tvm_ffi.Shape([array.ctypes.data for array in dense])
        self._methods = methods = dict(opener(source).items())
        self.launch, self.collect = methods["launch"], methods["collect"]
        self.launch_packed, self.output_shapes = methods["launch_packed"], methods["output_shapes"]
        self.synchronize = self.report_overflow = methods["synchronize"]
        # CUDA fails a thread that synchronizes the device during a capture. The GIL holds them off.
        methods["capture"].release_gil = False

    def capture(self, shapes: Shapes) -> None:
        borrowed = self._borrowed and list(map(tvm_ffi.from_dlpack, self._borrowed()))
        self._methods["capture"](list(map(tvm_ffi.Shape, shapes)), borrowed)

    def with_weights(self, weights: Held) -> "Session":
        """A session that shares this one's memory, and whose graphs read other weights."""
        return Session(self._manifest, self._methods["with_weights"], weights)


def open_session(
    manifest: Manifest, library: tvm.runtime.Module, weights: Held, device: int
) -> Session:
    if not library.implements_function(OPEN, query_imports=True):
        raise CutlassError("This model's library is of another release. Compile it again.")
    opener = library.get_function(OPEN, query_imports=True)
    return Session(
        manifest, lambda x: opener(library, manifest.to_json(), device, x, False), weights
    )
