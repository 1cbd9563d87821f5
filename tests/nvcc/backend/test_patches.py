"""Each patch of TVM is still needed, and none reaches a program that never asks for CUTLASS.

A test here that fails after an upgrade of TVM says that its patch can go.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
from tvm import relax
from tvm.relax import op
from tvm.relax.backend.cuda import cutlass, pipeline

from tvm_cutlass_byoc.backend import patches
from tvm_cutlass_byoc.backend.library import cuda_target
from zoo.programs import program

TVM = Path(tvm.__file__).parent

GUEST = """
import sys, tvm, tvm_ffi
from tvm import relax

assert tvm_ffi.get_global_func("relax.ext.cutlass")
assert not relax.backend.get_patterns_with_prefix("cutlass")
assert relax.backend.cuda.get_default_pipeline is relax.backend.cuda.pipeline.get_default_pipeline
assert tvm_ffi.get_global_func("cutlass.group_gemm")
assert {"tvm_cutlass_byoc.pipeline", "tvm_cutlass_byoc.workloads"}.isdisjoint(sys.modules)

from tvm_cutlass_byoc.backend import patches

tvm_ffi.register_global_func(patches.HOOK, lambda *_: "TVM's own", override=True)
patches.install(replaces_tvms_own=False)
assert tvm_ffi.get_global_func(patches.HOOK)() == "TVM's own"
"""


def test_importing_tvm_changes_and_displaces_nothing():
    subprocess.run([sys.executable, "-c", GUEST], check=True)


def test_tvms_wheel_has_no_code_generator():
    assert patches.HOOK.encode() not in (TVM / "lib" / "libtvm_compiler.so").read_bytes()


def test_tvms_wheel_has_no_packed_functions():
    assert not any(b"cutlass.group_gemm" in each.read_bytes() for each in TVM.glob("lib/*.so"))


def test_tvms_own_pass_fails_on_attention():
    spec = importlib.util.spec_from_file_location(f"{cutlass.__name__}_as_is", cutlass.__file__)
    spec.loader.exec_module(unpatched := importlib.util.module_from_spec(spec))
    mod = program(op.nn.attention, *[(2, 16, 4, 32)] * 3)
    assert len(cutlass.partition_for_cutlass(mod).functions) == 2
    with pytest.raises(KeyError, match="float16"):
        unpatched.partition_for_cutlass(mod)


def test_dlights_gemv_rule_fails_on_a_running_sum():
    def running_sum(x):
        is_before = op.less_equal(op.arange(5), op.reshape(op.arange(5), (5, 1)))
        return op.sum(op.where(is_before, op.expand_dims(x, 1), relax.const(0, "int64")), -1)

    mod, target = program(running_sum, (2, 5, "int64")), cuda_target(80)
    with target, pytest.raises(ValueError, match="too many values"):
        tvm.transform.Sequential(pipeline.legalize_passes(target))(mod)


def test_tvm_guards_cudas_fp8_header_by_sm_89():
    mod = program(lambda x: op.astype(x, "float16"), (8, "float8_e4m3fn"))
    sources = []

    def create(code, *rest):
        sources.append(bytes(code).decode())
        raise InterruptedError

    with patches._registered(patches.CUDA_MODULE_FACTORY, create), pytest.raises(RuntimeError):
        tvm.compile(mod, cuda_target(89), relax_pipeline="default")
    assert patches.FP8_GUARD in sources[0]


def test_tvms_parser_reads_the_whole_stack():
    assert "inspect.stack()" in (TVM / "tirx/script/parser/entry.py").read_text()
