"""What a card or its driver refuses: real kernels' host code, on a mock of the CUDA runtime."""

import ctypes
import re
from pathlib import Path

import pytest
import tvm_ffi
from tvm.relax import op

from tests.gpu.kernels.test_every_config import alone, rotary
from tests.nvcc.codegen.test_generated_code import as_if_on_gpu
from tests.support.configs import candidates
from tests.support.mock_gpu import mock_gpu
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.codegen.entries import entry_for, host_source
from tvm_cutlass_byoc.codegen.toolchain import locate, nvcc
from tvm_cutlass_byoc.kernels import Plan, estimates
from tvm_cutlass_byoc.kernels.gemm.hopper import HopperGemm
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.runtime import device, model
from zoo.programs import program

MOCK = Path(__file__).parents[2] / "support/mock_card.cc"
REFUSALS = ["nothing", "tensor map", "cluster query", "cluster launch", "PTX"]
KERNELS = re.compile("Hopper(?:Gemm|Attention)|TiledGemm|Attention|Rotary")
OPTIONS = Options(90)


def hopper_plan(workload):
    configs = list(estimates(workload, OPTIONS))
    config = next((c for c in configs if "wgmma" in str(c)), configs[0])
    return Plan((config,), (), OPTIONS, parts=tuple(map(hopper_plan, workload.parts)))


@pytest.fixture(scope="module")
def kernels_of(tmp_path_factory):
    """Calls an entry point under a refusal, and returns the templates that it launched."""
    dense = alone(op.matmul, (256, 64), (64, 256))
    clustered = next(
        c for c in candidates(dense, OPTIONS) if isinstance(c, HopperGemm) and c.cluster_m > 1
    )
    attention, fused = alone(op.nn.attention, *[(2, 128, 4, 64)] * 3), rotary()
    calls = {
        "dense": (dense, Plan((clustered,), (), OPTIONS)),
        "attention": (attention, hopper_plan(attention)),
        "fused": (fused, hopper_plan(fused)),
    }
    entries = [entry_for(symbol, *call) for symbol, call in calls.items()]
    units = dict.fromkeys(unit.source for entry in entries for unit in entry.units)
    objects = nvcc.compile_objects(["\n".join(units)], 90)
    objects += nvcc.compile_objects([host_source(entries), MOCK.read_text()], 90, flags=["--x=c++"])
    path = tmp_path_factory.mktemp("refusals") / "entries.so"
    nvcc.run_host_tool("g++", "-shared", "-Wl,-Bsymbolic", *objects, "-o", path)
    module, mock = tvm_ffi.load_module(path), ctypes.CDLL(str(path))
    mock.mock_take_launches.restype = ctypes.c_char_p

    def kernels_of(symbol, refusal):
        ctypes.c_int.in_dll(mock, "mock_refusal").value = REFUSALS.index(refusal)
        buffers = calls[symbol][0].signature.buffers
        module[symbol](*(as_if_on_gpu([n.at(()) for n in b.shape], b.dtype) for b in buffers))
        return [KERNELS.search(name)[0] for name in mock.mock_take_launches().decode().split()]

    return kernels_of


# The cluster's query comes first, because a kernel asks only until the card has room.
@pytest.mark.parametrize(
    ("symbol", "refusal", "kernels"),
    [
        ("dense", "cluster query", ["TiledGemm"]),
        ("dense", "nothing", ["HopperGemm"]),
        ("dense", "tensor map", ["TiledGemm"]),
        ("dense", "cluster launch", ["TiledGemm"]),
        ("attention", "nothing", ["HopperAttention"]),
        ("attention", "tensor map", ["Attention"]),
        ("fused", "nothing", ["HopperGemm"]),
        ("fused", "tensor map", ["TiledGemm", "Rotary"]),
    ],
)
def test_the_next_kernel_runs_when_the_card_refuses_one(kernels_of, symbol, refusal, kernels):
    assert kernels_of(symbol, refusal) == kernels


def test_a_call_whose_ptx_the_driver_cannot_read_names_both_versions(kernels_of):
    major, minor, _ = locate.find_nvcc().version
    with pytest.raises(ValueError, match=rf"nvcc {major}\.{minor}, .* CUDA 12\.4 or earlier"):
        kernels_of("dense", "PTX")


def test_load_refuses_only_the_ptx_of_an_nvcc_newer_than_the_driver(tmp_path, monkeypatch):
    major, minor, _ = locate.find_nvcc().version
    monkeypatch.setattr(device, "OLDEST_DRIVER", (12, 0))

    def load_on(sm, driver):
        monkeypatch.setattr(device, "gpu_info", lambda _: device.GpuInfo("a GPU", sm, 100))
        monkeypatch.setattr(device, "driver_version", lambda: driver)
        return load(tmp_path).manifest.sm

    with mock_gpu(), pytest.MonkeyPatch.context() as patch:
        compile_model(program(op.nn.relu, (8,)), {}, tmp_path, 80, tune=False, check=False)
        patch.setattr(model, "require_gpu", device.require_gpu)
        assert load_on(86, (12, 4)) == load_on(120, (major, minor)) == 80
        with pytest.raises(CutlassError, match=rf"nvcc {major}\.{minor}, .* CUDA 12\.4 .* sm=120"):
            load_on(120, (12, 4))
