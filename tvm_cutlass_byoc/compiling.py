"""From a module and its weights to the program that `compile_model` builds."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tvm

from .backend.cpu import Runner, on_cpu
from .backend.manifest import samples, signature
from .errors import CutlassError
from .frontend.carried import FILES
from .frontend.sample import without_sample
from .graph.relax_ir import IGNORES_PADDING
from .options import Options
from .passes import Program
from .passes.quantize.calibration import Scales, calibrate
from .runtime.manifest import Recipe
from .stages import run_stages

Params = Mapping[str, np.ndarray]
Calibration = Iterable[Mapping[str, Any]]  # Typical calls: each is a model's inputs by name.


def as_compiled(
    mod: tvm.IRModule,
    params: Params,
    options: Options,
    drop_padding: bool = False,
    before: str | None = None,
    recipe: Recipe | None = None,
) -> Program:
    """The program that `compile_model` builds, or what it is before a named stage."""
    program = _program(mod, params, options, drop_padding)
    program.recipe = calibrated(mod, params, options).recipe if recipe is None else recipe
    return run_stages(program, before)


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


def _program(mod: tvm.IRModule, params: Params, options: Options, packs: bool = False) -> Program:
    mod = without_sample(mod).without_attr(FILES)
    # Sized at the upper bounds, the outputs too, one set of buffers serves every shape.
    main = signature.inputs_first(mod["main"], params)
    mod["main"] = main.with_attr("relax.memory_plan_dynamic_func_output", 1)
    return Program(mod, options, packs, may_pack=IGNORES_PADDING in main.attrs)


def calibrated(
    mod: tvm.IRModule, params: Params, options: Options, inputs: Calibration | None = None
) -> Scales:
    """The scales of a build in fp8, from these inputs or from random tokens."""
    samples.require_use(inputs, options)
    if not options.quantize:
        return Scales(None, {})
    manifest = signature.describe(signature.inputs_first(mod["main"], params), params, options.sm)
    measured = [spec.name for spec in manifest.inputs if samples.is_measurement(spec)]
    if inputs is not None:
        batches = [samples.conforming(manifest, each) for each in samples.batches_of(inputs)]
    elif measured:
        raise CutlassError(
            f"The scales in fp8 depend on how large the input {measured[0]!r} is. Pass typical "
            "inputs as calibration=[{...}], or as --calibration inputs.npz."
        )
    else:
        batches = [samples.random_inputs(manifest, samples.modest_sizes(manifest))]
    program = _program(mod, params, dataclasses.replace(options, quantize=None, dump_dir=None))
    program.may_pack = False  # A row of padding is then never garbage.

    def runner(observed: Program) -> Runner:
        return on_cpu(run_stages(observed, before="choose_kernels"), params)

    program = run_stages(program, before="quantize")
    return calibrate(program, runner, batches, measured, are_noise=inputs is None)
