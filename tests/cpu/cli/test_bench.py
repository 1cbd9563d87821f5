"""The parts of `tvm-cutlass bench` that need no GPU."""

import ctypes

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

from tvm_cutlass_byoc.cli.bench import engines, kernels, plot
from tvm_cutlass_byoc.cli.bench.comparison import Result, format_results
from tvm_cutlass_byoc.cli.bench.floor import Peaks
from tvm_cutlass_byoc.cli.bench.measure import Latency
from zoo.programs import program, workloads_of

PEAKS = Peaks(flops=1e15, bytes=1e12, l2_bytes=50 << 20)
GEMM = "void tvm_cutlass::kernel<tvm_cutlass::HopperGemm<tvm_cutlass::gemm_0123456789ab::Config"


def dense(rows):
    return workloads_of(program(op.linear, (rows, 1000), (1000, 1000), num_input=1))[0]


def test_the_floor_is_the_weights_for_few_rows_and_the_arithmetic_for_many():
    assert PEAKS.floor_us(dense(1)) == pytest.approx(2)
    assert PEAKS.floor_us(dense(5000)) == pytest.approx(10)


def test_overlapping_kernels_cost_what_they_add():
    call = [("cast_kernel", 0, 2), (GEMM, 1, 6), (GEMM, 3, 24)]
    events = [
        {"name": name, "ts": 100 * repeat + start, "dur": duration}
        for repeat in range(kernels.CALLS)
        for name, start, duration in call
    ]
    _, few, many = kernels.summarize(events, [dense(1), dense(5000)], PEAKS)
    assert (few.name, few.launches, few.runs_us, few.costs_us) == (dense(1).describe(), 1, 6, 5)
    assert (many.costs_us, many.floor_us) == (20, pytest.approx(10))
    assert [k.floor_us for k in kernels.summarize(events[:-1], [dense(1)] * 2, PEAKS)] == [None] * 2


def test_a_gemms_kernel_of_moments_is_listed_beside_it():
    names = [GEMM.replace("HopperGemm", "MomentsKernel"), GEMM] * kernels.CALLS
    events = [{"name": name, "ts": n, "dur": 1} for n, name in enumerate(names)]
    _, gemm = kernels.summarize(events, [dense(1)], PEAKS)
    assert gemm.name == dense(1).describe()


@pytest.mark.parametrize("error", [0.43, float("nan")])
def test_a_wrong_engine_fails_and_has_no_time(error):
    right, wrong = (Result("any", 1, Latency(7.5, 0), each).checked() for each in (3e-3, error))
    assert (right.failure, wrong.timing) == (None, None)
    for results in ([right, wrong], [wrong, right]):
        report = format_results(results)
        assert f"failed: its outputs have an error of {error:.1e}" in report
        assert report.count("7.500") == 1


def test_a_models_name_stays_text_in_the_plot(tmp_path):
    plot.draw_latencies({"8x128": {"ours": 1, "peer": 3}}, r"$\bad$", tmp_path / "plot.svg")
    assert "3 ms, 3.00x" in (tmp_path / "plot.svg").read_text()


def test_an_engine_keeps_the_memory_that_its_graph_writes():
    written = []
    tvm.register_global_func("spy", lambda _, out: written.append(out.data_ptr()), override=True)
    mod = program(lambda x: op.exp(relax.call_dps_packed("spy", (x,), x.ty)), (3, 999))
    executable, x = tvm.compile(mod, "llvm"), tvm.runtime.tensor(np.ones((3, 999), "float16"))
    first, second = (relax.VirtualMachine(executable, tvm.cpu()) for _ in range(2))
    main = engines.keeping_storage(first)
    results = [main(x), second["main"](x)]
    assert written[0] not in (written[1], results[1].data_ptr())


def test_an_engine_keeps_the_scratch_that_its_graph_writes():
    runtime, cpu = ctypes.CDLL(None), (1, 0)
    runtime.TVMBackendAllocWorkspace.restype = ctypes.c_void_p

    def capture():
        page = runtime.TVMBackendAllocWorkspace(*cpu, ctypes.c_uint64(1 << 26), 1, 8)
        assert runtime.TVMBackendFreeWorkspace(*cpu, ctypes.c_void_p(page)) == 0
        return lambda: page

    first, second = (engines.keeping_scratch(capture) for _ in range(2))
    assert capture()() == capture()() not in (first(), second())
    assert first() != second()
