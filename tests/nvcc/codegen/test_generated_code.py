"""What can be seen of the generated C++ with no GPU."""

import ctypes
import subprocess

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm.relax import op

from tvm_cutlass_byoc.codegen.entries import entry_for, host_source
from tvm_cutlass_byoc.codegen.toolchain import locate, nvcc
from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.kernels import Plan, estimates
from tvm_cutlass_byoc.kernels.gemm.hopper import HopperGemm
from tvm_cutlass_byoc.kernels.gemm.tiled import AnyGemm
from tvm_cutlass_byoc.options import Options
from zoo.programs import program, workloads_of

DENSE = program(lambda *xwb: op.nn.gelu(op.linear(*xwb)), (4096, 1024), (1024, 1024), (1024,))
ATTENTION = program(op.nn.attention, *[(8, 128, 16, 64)] * 3)


@pytest.mark.parametrize(
    ("mod", "sm", "instructions"),
    [
        (DENSE, 90, ["wgmma.mma_async", ".f32.f16.f16", "cp.async.bulk.tensor"]),
        (ATTENTION, 90, ["wgmma.mma_async", ".f32.f16.f16"]),
        (DENSE, 86, ["mma.sync", ".f32.f16.f16.f32"]),
        (ATTENTION, 86, ["mma.sync", ".f32.f16.f16.f32"]),
    ],
    ids=["dense-90", "attention-90", "dense-86", "attention-86"],
)
def test_products_run_on_tensor_cores_and_sum_in_fp32(mod, sm, instructions, tmp_path):
    (workload,) = workloads_of(mod)
    config = next(iter(estimates(workload, Options(sm))))
    (source := tmp_path / "unit.cu").write_text(unit_for(workload, config, Options(sm)).source)
    ptx = tmp_path / "unit.ptx"
    flags = ["-std=c++17", "--expt-relaxed-constexpr", f"-DTVM_CUTLASS_SM={sm}", "-ptx", "-o", ptx]
    flags += [f"-arch=sm_{sm}{'a' * (sm == 90)}", *(f"-I{d}" for d in locate.include_dirs())]
    subprocess.check_call([locate.find_nvcc().path, *flags, source])
    assert [name for name in instructions if name not in ptx.read_text()] == []


# Each kernel notes its own number. Those that use TMA decline a K that is no multiple of 8.
STUB = """
extern "C" cudaError_t {function}(Call const& call) {{
  if ({is_aligned} && call.operands[0].size[kColumn] % 8) return kDeclined;
  launched = {number};
  return cudaSuccess;
}}
"""
RUNTIME = """
extern "C" __attribute__((visibility("default"))) int launched;
int launched;
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int*) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
char const* cudaGetErrorString(cudaError_t) { return ""; }
"""
BOUNDS = {"m": (0, 500), "k": (1, 64)}
SMALL, LARGE = HopperGemm(64, 16, "single", 4), HopperGemm(128, 128, "shared", 4)


@pytest.fixture(scope="module")
def kernel_for(tmp_path_factory):
    """Calls the entry point of a dynamic dense layer, and returns the config that it launched."""
    (workload,) = workloads_of(program(op.matmul, ("m", "k"), ("k", 64), bounds=BOUNDS))
    entry = entry_for("dense", workload, Plan((SMALL, LARGE), ((100 * 64,),), Options(90)))
    configs = [None, SMALL, LARGE, AnyGemm()]
    stubs = [
        STUB.format(
            function=unit_for(workload, config, Options(90)).function,
            is_aligned=int(config != AnyGemm()),
            number=number,
        )
        for number, config in enumerate(configs[1:], start=1)
    ]
    source = "".join([host_source([entry]), RUNTIME, *stubs])
    path = tmp_path_factory.mktemp("dispatch") / "entry.so"
    objects = nvcc.compile_objects([source], 90, flags=["--x=c++"])
    nvcc.run_host_tool("g++", "-shared", "-Wl,-Bsymbolic", *objects, "-o", path)
    dense, launched = tvm_ffi.load_module(path)["dense"], ctypes.CDLL(str(path))
    launched = ctypes.c_int.in_dll(launched, "launched")

    def kernel_for(m, k):
        launched.value = 0
        try:
            tensors = [as_if_on_gpu(shape) for shape in ((m, k), (k, 64), (m, 64))]
            dense(*tensors, as_if_on_gpu(workload.signature.workspace_bytes, "uint8"))
        except ValueError:
            assert launched.value == 0
            raise
        return configs[launched.value]

    return kernel_for


def as_if_on_gpu(shape, dtype="float16"):
    tensor = tvm_ffi.from_dlpack(np.zeros(shape, dtype))
    # A tensor object is a header of 24 bytes, then a DLTensor: the data, then the device's type.
    ctypes.c_int.from_address(tensor.__chandle__() + 32).value = tvm.cuda().dlpack_device_type()
    return tensor


@pytest.mark.parametrize(
    ("m", "k", "config"),
    [(1, 64, SMALL), (100, 8, SMALL), (101, 8, LARGE), (500, 63, AnyGemm()), (0, 64, None)],
)
def test_the_sizes_of_a_call_choose_its_kernel(kernel_for, m, k, config):
    assert kernel_for(m, k) == config


def test_a_call_past_the_bounds_launches_nothing(kernel_for):
    with pytest.raises(ValueError, match="m is 501, but this build takes 0 to 500"):
        kernel_for(501, 64)
