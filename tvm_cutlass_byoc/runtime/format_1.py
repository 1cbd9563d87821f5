"""Runs a folder of format 1, whose library leaves weights, shapes and its graphs to the caller."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from ..errors import CutlassError
from . import arguments, context
from .manifest import Manifest
from .session import Shapes

_OPEN, _MAX_GRAPHS = "tvm_cutlass_open_session", 128

tvm_ffi.register_error("CutlassError", CutlassError)


class OlderSession:
    """As `Session`. The later library warns of NaN and inf, and the earlier does not look."""

    def __init__(
        self,
        manifest: Manifest,
        library: tvm.runtime.Module,
        weights: Mapping[str, np.ndarray],
        device: tvm.runtime.Device,
    ) -> None:
        self._manifest, self._vm = manifest, VirtualMachine(library, device, memory_cfg="naive")
        originals = [tvm.runtime.tensor(weights[spec.name], device) for spec in manifest.weights]
        prepared = self._vm["prepare_weights"](*originals) or []
        device.sync(tvm_ffi.get_raw_stream(device))
        inputs = [
            (
                x.name,
                tvm_ffi.dtype(x.dtype),
                math.prod(shape),
                *x.value_range({}),
                bool(x.index_range),
            )
            for x, shape in zip(manifest.inputs, manifest.largest_shapes(), strict=True)
        ]
        self._is_later = library.implements_function(f"{_OPEN}_2", query_imports=True)
        opener = library.get_function(_OPEN + "_2" * self._is_later, query_imports=True)
        opener = functools.partial(opener, self._vm["main"], device, prepared, inputs)
        specs = (*manifest.inputs, *manifest.outputs, *manifest.weights)
        watched = len(manifest.outputs) * any(spec.dtype == "float16" for spec in specs)
        opened: Any = opener(watched) if self._is_later else (opener(), None)
        self._capture, self._overflowed = opened
        self._capture.release_gil = False
        self._graphs: dict[Shapes, Sequence[Any]] = {}  # The most recently used is last.
        self._number = 0
        for shapes in (manifest.largest_shapes(), manifest.smallest_shapes()):
            self.capture(shapes)

    def capture(self, shapes: Shapes) -> None:
        if shapes not in self._graphs:
            sizes = arguments.check_shapes(self._manifest, shapes)
            ranges = [spec.value_range(sizes) for spec in self._manifest.inputs]
            given = list(map(tvm_ffi.Shape, shapes)), *[ranges] * self._is_later
            self._graphs[shapes] = *self._capture(*given), shapes, ranges
        self._graphs[shapes] = graph = self._graphs.pop(shapes)
        self._launch, self._collect, self._output_shapes, self._shapes, self._ranges = graph
        self._number += 1
        if len(self._graphs) > _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def launch(self, *inputs: Any) -> int:
        return 0 if self._launch(*inputs) else self._number

    def output_shapes(self) -> Shapes:
        return self._output_shapes

    def collect(self, is_queued: bool, *outputs: Any) -> None:
        if (refusal := self._collect(*outputs)) is not None:
            n, *found = refusal
            spec = self._manifest.inputs[n]
            raise arguments.refuse_value(spec, self._shapes[n], self._ranges[n], *found)
        if not is_queued:
            self.report_overflow()

    def synchronize(self) -> None:
        if not self._is_later:
            context.synchronize_device()
        self.report_overflow()

    def report_overflow(self) -> None:
        if self._is_later and (found := self._overflowed(True)):
            warnings.warn(
                f"The output {self._manifest.outputs[found[0]].name!r} held NaN or inf, in this "
                "call or an earlier one. Unless an input did too, a value outgrew float16. "
                "Compile the model again, and such a call raises an error.",
                RuntimeWarning,
                stacklevel=1,
            )
