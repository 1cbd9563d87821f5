"""Every change that this package makes to TVM's own state, each with its reason.

tests/nvcc/backend/test_patches.py has a test for each, which fails once TVM no longer needs it.
`import tvm` reads this file, so it imports the rest of the package only when that is used.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm_ffi

HOOK = "relax.ext.cutlass"
CUDA_MODULE_FACTORY = "ffi.Module.create.cuda"
PARTITIONER = "tvm.relax.backend.cuda.cutlass"
FP8_GUARD = "(__CUDA_ARCH__ >= 890)\n#include <cuda_fp8.h>"
_FLOAT8_PAIRS = ("e5m2_e5m2", "e5m2_e4m3", "e4m3_e4m3")
PACKED_FUNCTIONS = (
    "cutlass.group_gemm",
    *(f"cutlass.{kind}_{pair}_fp16" for kind in ("group_gemm", "gemm") for pair in _FLOAT8_PAIRS),
    *(f"cutlass.groupwise_scaled_{kind}_e4m3fn_e4m3fn" for kind in ("gemm", "bmm")),
)


def install(replaces_tvms_own: bool) -> None:
    """A TVM that was built with CUTLASS keeps its backend, until a program imports our compiler."""
    if not replaces_tvms_own and tvm_ffi.get_global_func(HOOK, allow_missing=True) is not None:
        return

    def generate(*arguments: Any) -> Any:
        return importlib.import_module(".hook", __package__).generate(*arguments)

    def preprocess_weight(packed: Any, _sm: int, _is_int4: bool) -> Any:
        """TVM's own kernel needs its weights reordered. Ours reads them as they are."""
        return packed.copyto(packed.device)

    tvm_ffi.register_global_func(HOOK, generate, override=True)
    tvm_ffi.register_global_func("cutlass.ft_preprocess_weight", preprocess_weight, override=True)
    _supply_packed_functions()
    if PARTITIONER in sys.modules:
        _review_partitions_in(sys.modules[PARTITIONER])
    elif _PartitionerFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PartitionerFinder)


def _supply_packed_functions() -> None:
    """TVM's wheel has none. A build links them in, since the host that runs it may lack nvcc."""
    if any(tvm_ffi.get_global_func(name, allow_missing=True) for name in PACKED_FUNCTIONS):
        return

    def call(name: str, *arguments: Any) -> None:
        importlib.import_module(".packed_calls", __package__).call(name, *arguments)

    for name in PACKED_FUNCTIONS:
        tvm_ffi.register_global_func(name, functools.partial(call, name))
    if (relax := sys.modules.get("tvm.relax")) is not None:
        vars(relax)["build"] = _linking_packed_functions(relax)


def _linking_packed_functions(relax: Any) -> Callable[..., Any]:
    import tvm

    @functools.wraps(build := relax.build)
    def link_and_build(mod: Any, target: Any = None, *others: Any, **settings: Any) -> Any:
        chosen = tvm.target.Target.current() if target is None else tvm.target.Target(target)
        called = set()
        if chosen is not None and chosen.kind.name == "cuda":
            for function in (x for x in mod.functions.values() if isinstance(x, relax.Function)):
                relax.analysis.post_order_visit(function, lambda x: called.add(called_function(x)))
        if not called.isdisjoint(PACKED_FUNCTIONS):
            sm = int(chosen.attrs["arch"].removeprefix("sm_").rstrip("af"))
            mod = importlib.import_module(".packed_calls", __package__).link(mod, sm)
        return build(mod, target, *others, **settings)

    return link_and_build


def called_function(expr: Any) -> str | None:
    """The name of the function that a `call_dps_packed` calls."""
    is_packed = getattr(getattr(expr, "op", None), "name", None) == "relax.call_dps_packed"
    return getattr(expr.args[0], "global_symbol", None) if is_packed else None


def _review_partitions_in(partitioner: Any) -> None:
    """TVM's `annotate_workspace` fails on attention.

    It is also the last step at which a partition that no kernel takes can go back to TVM.
    """

    def review(mod: Any, _: Any) -> Any:
        return importlib.import_module(".upstream", __package__).review_partitions(mod)

    as_pass = partitioner.tvm.transform.module_pass
    partitioner.annotate_workspace = as_pass(review, opt_level=0, name="ReviewForCutlass")


class _PartitionerFinder:
    """Importing TVM's partitioner registers its patterns, so its patch waits for a program to."""

    @classmethod
    def find_spec(cls, name: str, *_: Any, **__: Any) -> Any:
        if name != PARTITIONER:
            return None
        sys.meta_path.remove(cls)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_patch(module: Any) -> None:
            load(module)
            _review_partitions_in(module)

        spec.loader.exec_module = load_and_patch
        return spec


def guard_default_pipeline(ours: Callable[[Any], Any], applies: Callable[[Any], bool]) -> None:
    """DLight's GEMV rule writes out of bounds, so a module with our kernels gets our pipeline."""
    import tvm
    from tvm.relax.backend import cuda

    def default_pipeline(target: Any) -> Any:
        def run(mod: Any, _: Any) -> Any:
            with target:
                return (ours if applies(mod) else cuda.pipeline.get_default_pipeline)(target)(mod)

        return tvm.transform.module_pass(run, opt_level=0, name="DefaultCudaPipeline")

    cuda.get_default_pipeline = default_pipeline


@contextmanager
def compiling_cuda_with(compile_source: Callable[[str], bytes], factory: Any) -> Iterator[None]:
    """With no driver, TVM stores its kernels as source, which the serving host must then compile.

    Its stand-in for fp8 below sm 89 knows neither zero nor infinity, so CUDA's header serves too.
    """

    def create(code: bytes, form: str, functions: Any, sources: Any) -> Any:
        if form == "cuda":
            source = bytes(code).decode().replace(FP8_GUARD, FP8_GUARD.replace("89", "80"))
            code, form = compile_source(source), "cubin"
        return factory(code, form, functions, sources)

    with (
        _registered(CUDA_MODULE_FACTORY, create),
        _registered("tvm.support.nvcc.supports_fp8", lambda _: True),
    ):
        yield


def import_tensor_cores() -> None:
    """TVM's parser seeks the module of every stack frame, for minutes once PyTorch is loaded."""
    from unittest import mock

    with mock.patch("inspect.getmodule", lambda *_: None):
        importlib.import_module("tvm.s_tir.tensor_intrin.cuda")


@contextmanager
def _registered(name: str, function: Callable[..., Any]) -> Iterator[None]:
    previous = tvm_ffi.get_global_func(name, allow_missing=True)
    tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        if previous is None:
            tvm_ffi.remove_global_func(name)
        else:
            tvm_ffi.register_global_func(name, previous, override=True)
