"""Runs a model as it is compiled, with no GPU."""

import tvm

from ..backend.cpu import Runner, on_cpu
from ..compiling import Params, as_compiled
from ..options import Options
from ..runtime.manifest import Recipe


def simulate(
    mod: tvm.IRModule,
    params: Params,
    options: Options,
    drop_padding: bool = False,
    recipe: Recipe | None = None,
) -> Runner:
    """The stages of `compile_model`, with each kernel's NumPy reference in its place."""
    # A reference stands for any kernel, so none needs choosing.
    return on_cpu(as_compiled(mod, params, options, drop_padding, "choose_kernels", recipe), params)
