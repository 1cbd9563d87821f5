"""From a module and its weights to the program that `compile_model` builds."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tvm

from .backend.manifest import samples, signature
from .errors import CutlassError
from .frontend.sample import without_sample
from .options import Options
from .passes import Program
from .passes.quantize.calibration import Scales, calibrate
from .runtime.manifest import Recipe
from .runtime.text import embedding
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
    # Pooling reads no padded token, so where nothing else is returned, none need be computed.
    names = list(mod["main"].attrs.get("output_names", ()))
    may_pack = mod.get_attr(embedding.FILES) is not None and names == [embedding.OUTPUT]
    mod = without_sample(mod).without_attr(embedding.FILES)
    # Sized at the upper bounds, the outputs too, one set of buffers serves every shape.
    main = signature.inputs_first(mod["main"], params)
    mod["main"] = main.with_attr("relax.memory_plan_dynamic_func_output", 1)
    program = Program(mod, options, is_loaded=True, packs=drop_padding, may_pack=may_pack)
    program.recipe = calibrated(mod, params, options).recipe if recipe is None else recipe
    return run_stages(program, before)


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
    plain = dataclasses.replace(options, quantize=None, dump_dir=None)
    unpacked = mod.clone().without_attr(embedding.FILES)  # A row of padding is then never garbage.
    program = as_compiled(unpacked, params, plain, before="quantize")
    finish = functools.partial(run_stages, before="choose_kernels")
    return calibrate(program, finish, params, batches, measured, are_noise=inputs is None)
