"""Every change that this package makes to TVM's own state, each with its reason.

tests/nvcc/backend/test_patches.py has a test for each, which fails once TVM no longer needs it.
`import tvm` reads this file, so it imports the rest of the package only when that is used.
"""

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
    if PARTITIONER in sys.modules:
        _review_partitions_in(sys.modules[PARTITIONER])
    elif _PartitionerFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PartitionerFinder)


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
