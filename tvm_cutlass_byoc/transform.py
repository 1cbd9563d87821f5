"""The compiler as a pass of TVM's. It runs the stages that `compile_model` runs."""

from collections.abc import Mapping

import numpy as np
import tvm
from tvm import relax

from .backend import binding, patches
from .backend.outlining import with_partitions
from .errors import CutlassError
from .frontend.carried import FILES
from .frontend.relax import Params, read_module
from .frontend.relax.shapes import with_shapes
from .frontend.sample import without_sample
from .graph import is_offloaded, relax_ir
from .options import Options
from .passes import Program
from .stages import run_stages

# A joined call keeps its two parts, so what is joined for Hopper builds for any card.
_OPTIONS = Options(sm=90)

patches.install(replaces_tvms_own=True)


def PartitionForCutlass(
    params: Params | None = None,
    annotate_codegen: bool = True,
    *,
    dtype: str | None = None,
    lift_weights: bool = False,
) -> tvm.transform.ModulePass:
    """`partition_for_cutlass`, for a `Sequential`."""

    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        return partition_for_cutlass(
            mod, params, annotate_codegen, dtype=dtype, lift_weights=lift_weights
        )

    return tvm.transform.module_pass(run, opt_level=0, name="PartitionForCutlass")


def partition_for_cutlass(
    mod: tvm.IRModule,
    params: Params | None = None,
    annotate_codegen: bool = True,
    *,
    dtype: str | None = None,
    lift_weights: bool = False,
) -> tvm.IRModule:
    """Rewrite `mod`, and move what CUTLASS can run into functions of their own.

    `params` become constants. With `lift_weights`, the work on any other weights of a function `f`
    moves into `f_transform_params`, which runs once. `dtype` converts the module, as a frontend's
    does. Without `annotate_codegen`, the result compiles for any target.
    """
    source = without_sample(relax_ir.require_module(mod)).without_attr(FILES)
    source, arrays = read_module(source, params, dtype)
    weights = {}
    for name, function in relax_ir.functions(source):
        if not is_offloaded(function):
            given = arrays.get(name.name_hint)
            lifts = lift_weights and given is not None and not binding.runs_once(name.name_hint)
            source[name], weights[name.name_hint] = _binding(function, given or {}, lifts)
    if lift_weights and all(each is not None for each in weights.values()):
        raise CutlassError(
            "lift_weights needs a function whose attribute num_input says where its weights begin, "
            "and one weight that `params` does not bind."
        )

    program = run_stages(Program(source, _OPTIONS), before="choose_kernels", without="drop_padding")
    constants = {
        name: binding.take_prepared(program, name, each)
        for name, each in weights.items()
        if each is not None
    }
    result = with_partitions(program, annotate_codegen)
    for name, values in constants.items():
        result[name] = binding.with_constants(result[name], values)
    for name, preparer in program.preparers.items():
        if (transform := name + binding.TRANSFORM_PARAMS) in result:
            raise CutlassError(
                f"The module has {transform} already. Run PartitionForCutlass with lift_weights "
                "in place of LiftTransformParams, or without it."
            )
        result[transform] = binding.as_transform_params(result[preparer], transform)
        del result[preparer]
    return result


def _binding(
    function: relax.Function, arrays: Mapping[str, np.ndarray], lifts: bool
) -> tuple[relax.Function, binding.Tensors | None]:
    """The function as the stages take it, and its bound weights, or None if the rest are lifted."""
    function = with_shapes(function, arrays)
    tensors = {
        var: tvm.runtime.tensor(np.asarray(arrays[var.name], order="C"))
        for var in function.params
        if var.name in arrays
    }
    if "num_input" in function.attrs:
        inputs = function.params[: int(function.attrs["num_input"])]
        function = function.with_attr("num_input", sum(var not in tensors for var in inputs))
    passed = [var for var in function.params if var not in tensors]
    function = relax_ir.with_parameters(function, [*passed, *tensors])
    if lifts and len(relax_ir.weights(function)) > len(tensors):
        return function.bind_params(tensors) if tensors else function, None
    return function.with_attr(relax_ir.BOUND, len(tensors)), tensors
