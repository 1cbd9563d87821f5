"""Runs a module or a program with no GPU."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.s_tir import dlight

from ..graph import relax_ir
from ..passes import Program
from ..passes.lifting import PREPARE
from ..workloads.convolution import Sliding, Windows, convolve
from ..workloads.dtypes import FLOAT8, rounded, shared_array
from .calls import Lowered, with_external_calls
from .legalizing import Lowering, legalize, lower_as_usual
from .reference import register, serve_with_numpy
from .widening import widen

Runner = Callable[..., list[np.ndarray]]  # From inputs by name to outputs in order.
# A small model takes longer to optimize than to run.
QUICK_LLVM = tvm.target.Target({"kind": "llvm", "opt-level": 0})
# With fewer weights than this, fusing and scheduling TVM's loops takes longer than it saves.
_MANY_WEIGHTS = 1 << 24
_SHARING_ALL_CORES = -3  # A value of TVM's AffinityMode.


def on_cpu(
    program: Program, params: Mapping[str, np.ndarray], lowered: Lowered | None = None
) -> Runner:
    """Each kernel's NumPy reference stands in its place. A thread prepares the weights."""
    main = program.source["main"]
    inputs, weights = main.params[: main.attrs["num_input"]], relax_ir.weights(main)
    mod, workloads = lowered or with_external_calls(program)
    register(workloads)
    # The VM looks its functions up here, since TVM's registry has no lock against a build's writes.
    machine = relax.VirtualMachine(_compiled(mod, params.values()), tvm.cpu())
    prepare = machine[PREPARE]
    prepared = _on_all_cores(lambda: prepare(*_tensors(weights, params, _borrowed)) or ())
    return lambda **arrays: _run(machine, *_tensors(inputs, arrays), *prepared.result())


def evaluate(program: Program, name: str, arguments: Sequence[tvm_ffi.Tensor]) -> Sequence[Any]:
    """Calls a function, in a thread that has none of the caller's target and pass settings."""

    def call() -> Any:
        executable = _compiled(serve_with_numpy(program), arguments)
        return relax.VirtualMachine(executable, tvm.cpu())[name](*arguments)

    return _on_all_cores(call).result()


def interpret(mod: tvm.IRModule, params: Mapping[str, np.ndarray]) -> Runner:
    """The graph op by op, with no rewrite and no partition."""
    machine = relax.VirtualMachine(_compiled(widen(mod), params.values()), tvm.cpu())
    variables = mod["main"].params
    return lambda **arrays: _run(machine, *_tensors(variables, {**params, **arrays}))


def _by_numpy(call: relax.Call, function: Callable[..., None], *attributes: Any) -> relax.Expr:
    """The call, served by a function of `attributes`, the operands and the result."""

    def serve(*tensors: tvm_ffi.Tensor) -> None:
        with np.errstate(all="ignore"):
            function(
                *attributes, *(shared_array(x, str(x.dtype)).reshape(x.shape) for x in tensors)
            )

    name = f"tvm_cutlass.numpy{function.__name__}{attributes}"
    tvm_ffi.register_global_func(name, serve, override=True)
    return relax.call_dps_packed(name, relax.Tuple(call.args), call.ty)


def _lower_matmul(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's loops for a CPU are not tiled, and would take minutes over a real model."""
    return _by_numpy(call, _matmul)


def _matmul(a: np.ndarray, b: np.ndarray, result: np.ndarray) -> None:
    result[...] = a.astype(result.dtype, copy=False) @ b.astype(result.dtype, copy=False)


def _lower_conv2d(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs, filters = call.attrs, relax_ir.dimensions(call.args[1]) or []
    layouts = tuple(map(str, (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)))
    is_static = all(isinstance(size, tvm.tirx.IntImm) for size in filters)
    if set(map(len, (*layouts, filters))) != {4} or not is_static:
        return lower_as_usual(builder, call)
    sizes = [filters[layouts[1].index(axis)] for axis in "HW"]
    fields = sizes, attrs.strides, attrs.padding[:2], attrs.padding[2:], attrs.dilation
    windows = tuple(Sliding(*map(int, each)) for each in zip(*fields, strict=True))
    return _by_numpy(call, _conv2d, layouts, windows, int(attrs.groups))


def _conv2d(layouts: Sequence[str], windows: Windows, groups: int, *arrays: np.ndarray) -> None:
    orders = zip(arrays, layouts, ("NHWC", "OHWI", "NHWC"), strict=True)
    image, filters, result = (np.einsum(f"{own}->{wanted}", x) for x, own, wanted in orders)
    product = convolve(image, filters.reshape(groups, len(filters) // groups, -1), windows)
    result[...] = product.swapaxes(0, 1).reshape(result.shape)


def _lower_reduction(name: str, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's loop for a CPU starts a result at its first term, so an empty axis would leave none."""
    sizes = relax_ir.dimensions(call.args[0]) or []
    axes = tuple(range(len(sizes)) if call.attrs.axis is None else map(int, call.attrs.axis))
    if all(isinstance(sizes[axis], tvm.tirx.IntImm) for axis in axes):
        return lower_as_usual(builder, call)
    return _by_numpy(call, _reduce, name, axes)


def _reduce(name: str, axes: tuple[int, ...], x: np.ndarray, result: np.ndarray) -> None:
    result[...] = getattr(np, name)(x, axes).reshape(result.shape)


def _lower_float8(
    function: Callable[..., None], builder: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """TVM's stand-in for fp8 on a CPU knows neither zero, infinity nor saturation."""
    if any(str(each.ty.dtype) in FLOAT8 for each in (call, *call.args)):
        return _by_numpy(call, function)
    return lower_as_usual(builder, call)


def _cast(source: np.ndarray, result: np.ndarray) -> None:
    result[...] = rounded(source.astype("float32"), result.dtype.name)


def _where(condition: np.ndarray, a: np.ndarray, b: np.ndarray, result: np.ndarray) -> None:
    result[...] = np.where(condition, a, b)


class _InParallel(dlight.ScheduleRule):
    """Inlines the elementwise steps of a fused kernel, and gives its rows to all cores."""

    def apply(self, function: Any, target: tvm.target.Target, tunable: bool) -> Any:
        schedule = tvm.s_tir.Schedule(function)
        try:
            blocks = dlight.normalize_prim_func(schedule)
            for block in dlight.try_inline(schedule, blocks) if blocks else ():
                if block.dom_kind().startswith("S"):
                    schedule.parallel(schedule.get_loops(block.block_rv)[0])
        except (tvm.error.InternalError, tvm.s_tir.ScheduleError):
            return None
        return schedule


def _compiled(mod: tvm.IRModule, weights: Iterable[Any]) -> relax.VMExecutable:
    lowerings: dict[str, Lowering] = {
        "matmul": _lower_matmul,
        "nn.conv2d": _lower_conv2d,
        **{name: functools.partial(_lower_reduction, name) for name in ("sum", "prod")},
        "astype": functools.partial(_lower_float8, _cast),
        "where": functools.partial(_lower_float8, _where),
    }
    transform, target, passes = relax.transform, QUICK_LLVM, [legalize(lowerings)]
    if sum(math.prod(each.shape) for each in weights) >= _MANY_WEIGHTS:
        # The generic x86 CPU has no instruction that converts float16.
        flags = {"avx2", "f16c"}.intersection(Path("/proc/cpuinfo").read_text().split())
        target = tvm.target.Target(
            {"kind": "llvm", "mattr": [f"+{flag}" for flag in flags], "fast-math-reassoc": True}
        )
        passes += [transform.AnnotateTIROpPattern(), transform.FuseOps(), transform.FuseTIR()]
        passes.append(dlight.ApplyDefaultSchedule(_InParallel()))
    with target:
        mod = tvm.transform.Sequential(passes)(mod)
    return compile_quickly(mod, target)


def compile_quickly(
    mod: tvm.IRModule, target: tvm.target.Target = QUICK_LLVM
) -> relax.VMExecutable:
    """Assertions take most of LLVM's time, so they go unless the caller's `PassContext` keeps them.

    Relax has typed each call, and the check holds its inputs to the manifest's sizes.
    """
    config = {"tirx.disable_assert": True, **tvm.transform.PassContext.current().config}
    with tvm.transform.PassContext(config=config):
        return tvm.compile(mod, target)


def _on_all_cores(work: Callable[[], Any]) -> Future[Any]:
    """TVM gives a thread half of the cores, unless that thread asks for more."""
    cores = list(map(str, os.sched_getaffinity(0)))
    configure = tvm_ffi.get_global_func("runtime.config_threadpool")
    thread = ThreadPoolExecutor(1, "", configure, (_SHARING_ALL_CORES, len(cores), cores))
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future


def _run(machine: relax.VirtualMachine, *tensors: tvm_ffi.Tensor) -> list[np.ndarray]:
    result = machine["main"](*tensors)
    arrays = [each.numpy() for each in ([result] if isinstance(result, tvm_ffi.Tensor) else result)]
    # TVM's pool is the process's, and would hold on to every temporary.
    tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()
    return arrays


def _tensors(
    variables: Sequence[relax.Var],
    arrays: Mapping[str, Any],
    convert: Callable[[np.ndarray], tvm_ffi.Tensor] = tvm.runtime.tensor,
) -> list[tvm_ffi.Tensor]:
    return [convert(np.asarray(arrays[x.name], str(x.ty.dtype), order="C")) for x in variables]


def _borrowed(array: np.ndarray) -> tvm_ffi.Tensor:
    """A copy only where DLPack cannot lend the array, or TVM's loops need it better aligned."""
    can_lend = array.flags.carray and array.dtype == np.float16 and array.ctypes.data % 64 == 0
    return tvm_ffi.from_dlpack(array) if can_lend else tvm.runtime.tensor(array)
