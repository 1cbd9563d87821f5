"""TVM's own CUDA pipeline, for whatever is not offloaded."""

from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.backend.cuda import pipeline
from tvm.s_tir import dlight

from ..graph import is_offloaded, relax_ir
from .inlining import bound_inlining
from .legalizing import legalize


def without_gemv(target: tvm.target.Target) -> tvm.transform.Pass:
    """DLight's GEMV rule is left out, and its rules for reductions take those loops.

    It writes past the end of a result whose rows do not fill a block, and crashes on a running sum.
    """
    _, *fusion, scheduling = pipeline.legalize_passes(target)
    kept = (r for r in scheduling.rules if not isinstance(r, dlight.gpu.GEMV))
    plan_memory, *finalize = pipeline.finalize_passes(target)
    rules = (_Yielding(_Reduction() if type(r) is dlight.gpu.Reduction else r) for r in kept)
    return tvm.transform.Sequential(
        [
            *pipeline.library_dispatch_passes(target),
            bound_inlining,
            legalize(),
            *fusion,
            dlight.ApplyDefaultSchedule(*rules),
            unroll_vectors_of_bools,
            hide_unprovable_indices,
            skip_empty_grids,
            *pipeline.dataflow_lower_passes(target),
            flatten_empty_constants,
            _unless_branching(plan_memory),
            *finalize,
        ]
    )


def as_it_comes(target: tvm.target.Target) -> tvm.transform.Pass:
    """A peer's kernel that faults would end every engine in its process, so one repair stays."""
    return tvm.transform.Sequential(
        [pipeline.get_default_pipeline(target), unroll_vectors_of_bools]
    )


def _unless_branching(plan_memory: tvm.transform.Pass) -> tvm.transform.Pass:
    """TVM's plan reuses the storage of one branch in code that may run without that branch."""

    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        planned = plan_memory(mod).clone()
        for name, function in relax_ir.functions(mod):
            if any(isinstance(each.value, relax.If) for each in relax_ir.bindings(function.body)):
                planned[name] = function
        return planned

    return tvm.transform.module_pass(run, opt_level=0, name="PlanMemoryWithoutBranches")


@tirx.transform.prim_func_pass(opt_level=0, name="UnrollVectorsOfBools")
def unroll_vectors_of_bools(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """TVM moves a vector of bools as 16 bits for each, though a tensor holds 8."""

    def unrolled(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        types: list[str] = []
        tvm_ffi.structural_walk(
            loop.body,
            [
                (tvm.ir.TensorLoad, lambda load: types.append(str(load.ty.dtype))),
                (tirx.BufferStore, lambda store: types.append(str(store.value.ty.dtype))),
            ],
        )
        if "bool" not in types:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)

    return tvm_ffi.structural_map(function, (tirx.For, unrolled))


@tirx.transform.prim_func_pass(opt_level=0, name="HideUnprovableIndices")
def hide_unprovable_indices(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """TVM's analysis of indices asserts on some sizes with an offset, such as `8 * (width + 7)`.

    A kernel that fails so reads its block's index as `index | 0`, which the analysis leaves alone.
    """
    sizes = (size for each in function.params for size in getattr(each.ty, "shape", ()))
    if all(isinstance(size, tirx.IntImm | tirx.Var) for size in sizes) or _lowers(function):
        return function

    def hidden(loop: tirx.For) -> tirx.For:
        if loop.thread_binding is None or loop.thread_binding.thread_tag != "blockIdx.x":
            return loop
        index = loop.loop_var
        body = tvm_ffi.structural_map(
            loop.body, (tirx.Var, lambda var: var | 0 if var.same_as(index) else var)
        )
        return tirx.For(index, loop.min, loop.extent, loop.kind, body, loop.thread_binding)

    return tvm_ffi.structural_map(function, (tirx.For, hidden))


def _lowers(function: tirx.PrimFunc) -> bool:
    target = tvm.target.Target.current()
    lower, *_ = tirx.get_default_tir_pipeline(target)
    try:
        lower(tirx.transform.BindTarget(target)(tvm.IRModule({"main": function})))
    except tvm.error.InternalError:
        return False
    return True


@tirx.transform.prim_func_pass(opt_level=0, name="SkipEmptyGrids")
def skip_empty_grids(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """TVM launches one block for an empty grid, which then writes past the end of its result.

    The guard is a loop of one turn or none, since TVM puts no barrier in a kernel under an `if`.
    """

    def guarded(loop: tirx.For, mutator: Any) -> tirx.Stmt:
        if loop.thread_binding is None:  # The host runs this loop, and may size a grid within it.
            return mutator.default_mutate(loop)
        inner: list[tirx.For] = []
        tvm_ffi.structural_walk(loop, (tirx.For, inner.append))
        extents = (each.extent for each in inner if each.thread_binding is not None)
        tests = [x > 0 for x in extents if not (isinstance(x, tirx.IntImm) and x.value > 0)]
        if not tests:
            return loop
        turns = tirx.all(*tests).astype("int32")
        return tirx.For(tirx.Var("turn", "int32"), 0, turns, tirx.ForKind.SERIAL, loop)

    return tvm_ffi.structural_mutate(function, (tirx.For, guarded))


@relax.transform.function_pass(opt_level=0, name="FlattenEmptyConstants")
def flatten_empty_constants(function: relax.Function, *_: Any) -> relax.Function:
    """TVM cannot load a library with an empty constant whose first axis is not the empty one."""

    @relax.expr_functor.mutator
    class Flattener(relax.PyExprMutator):
        def visit_generic_const_(self, constant: relax.Expr) -> relax.Expr:
            if not relax_ir.is_tensor_constant(constant) or 0 not in constant.value.shape[1:]:
                return constant
            flat = relax.const(constant.value.numpy().ravel(), constant.ty.dtype)
            return relax.op.memory.view(flat, constant.ty.shape)

    return Flattener().visit_expr(function)


def tvm_launches(mod: tvm.IRModule) -> dict[str, list[str]]:
    """The kernels and external calls that each function launches, once TVM has fused."""
    target = tvm.target.Target("llvm")
    _, *fusion, _ = pipeline.legalize_passes(target)
    with target:
        passes = [bound_inlining, legalize(), *fusion, relax.transform.RewriteDataflowReshape()]
        mod = tvm.transform.Sequential(passes)(mod)
    offloaded = {name for name, function in relax_ir.functions(mod) if is_offloaded(function)}

    def launches(function: relax.Function) -> Iterator[str]:
        for value in (binding.value for binding in relax_ir.bindings(function.body)):
            if relax_ir.op_name(value) in ("call_tir", "call_tir_inplace", "call_dps_packed"):
                yield str(getattr(value.args[0], "name_hint", None) or value.args[0].global_symbol)
            elif isinstance(value, relax.Call) and value.op in offloaded:
                yield str(value.op.name_hint)

    functions = (item for item in relax_ir.functions(mod) if item[0] not in offloaded)
    return {str(name.name_hint): list(launches(function)) for name, function in functions}


class _Reduction(dlight.gpu.Reduction):
    """Where a thread sums several outputs, as in a grouped convolution, another stores them."""

    def _sch_inner_spatial(self, *arguments: Any) -> None:
        _, _, _, _, outputs_a_thread, *_ = arguments
        if outputs_a_thread:
            raise AssertionError("this schedule would read the registers of other threads")
        super()._sch_inner_spatial(*arguments)


class _Yielding(dlight.ScheduleRule):
    """DLight's rules assert on loops that they do not expect. The next rule then takes those."""

    def __init__(self, rule: dlight.ScheduleRule) -> None:
        self._rule = rule

    def apply(self, function: Any, target: tvm.target.Target, tunable: bool) -> Any:
        try:
            return self._rule.apply(function, target, tunable)
        except (AssertionError, tvm.error.InternalError, tvm.s_tir.ScheduleError):
            return None
