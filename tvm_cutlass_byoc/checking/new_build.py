"""The check that ends a compile. With no GPU, the CPU does its share while the build goes on."""

import contextlib
import functools
import warnings
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np
import tvm

from ..backend.calls import Lowered
from ..backend.cpu import on_cpu
from ..backend.manifest.samples import conforming
from ..compiling import Params
from ..errors import CutlassError
from ..frontend.sample import Arrays, attached
from ..passes import Program
from ..runtime.manifest import Manifest
from . import own_graph
from .comparison import CheckFailed, compare, runs_here


class BuildCheck:
    def __init__(
        self, mod: tvm.IRModule, params: Params, program: Program, lowered: Lowered
    ) -> None:
        """The CPU starts to prepare the weights."""
        self._mod, self._params, self._sample = mod, params, attached(mod, params)
        self._runner = functools.cache(lambda: on_cpu(program, params, lowered))
        self._simulates = not runs_here(program.options.sm)
        self._outputs: Future[list[np.ndarray]] | None = None
        if self._simulates:
            with contextlib.suppress(CutlassError):  # The build gives the clearer error.
                self._runner()

    def start_sample(self, manifest: Manifest, background: Executor) -> None:
        """The run reads TVM's registry, which has no lock, so TVM's compiler must have ended."""
        if self._simulates and self._sample:
            inputs = conforming(manifest, self._sample.inputs)
            self._outputs = background.submit(self._runner(), **inputs)

    def findings(self, draft: Path) -> str:
        """What the check found, if the build passes it."""
        mod, params = self._mod, self._params
        try:
            sample = self._sample or own_graph.sample_of(mod, params, Manifest.read(draft))
        except own_graph.CannotRun as cause:
            warnings.warn(message := f"The build is not checked, as {cause}.", stacklevel=3)
            return message
        if not (findings := compare(draft, mod, params, sample, self._simulated)).passed:
            raise CheckFailed(
                f"The build fails its check, so nothing was written. {findings}\n"
                "To keep it all the same, pass --no-check, or check=False."
            )
        return str(findings)

    def _simulated(self, inputs: Arrays) -> list[np.ndarray]:
        return self._outputs.result() if self._outputs else self._runner()(**inputs)
