"""Tuning through a real tracker and real servers on loopback."""

import json
import threading
from pathlib import Path

import pytest
from tvm.relax import op

from tests.support.rpc import tracker_with_servers
from tvm_cutlass_byoc import CutlassError, partition_for_cutlass, tune_cutlass_kernels
from tvm_cutlass_byoc.codegen.toolchain import locate, nvcc
from tvm_cutlass_byoc.profiler.libraries import Libraries
from tvm_cutlass_byoc.profiler.servers import Servers
from tvm_cutlass_byoc.runtime.device import gpu_info
from zoo.programs import program

MODEL = program(lambda x, a, b: op.linear(op.linear(x, a), b), (64, 64), (128, 64), (64, 128))


@pytest.fixture(scope="module")
def tracker():
    with tracker_with_servers(2) as tracker:
        yield tracker


@pytest.fixture
def tune_with_mock_gpu(tmp_path, monkeypatch):
    def tune(tracker, fault=""):
        source = Path(__file__).parents[2] / "support/mock_harness.cc"
        flags = [f"-I{folder}" for folder in locate.include_dirs()]
        flags += [f"-DFAULT={fault}", f'-DMARK="{tmp_path / "mark"}"']
        harness, log = tmp_path / "harness.so", tmp_path / "log"
        nvcc.run_host_tool("g++", "-std=c++20", "-shared", "-fPIC", *flags, source, "-o", harness)
        monkeypatch.setattr(Libraries, "harness", lambda _: harness)
        options = {"tracker": tracker, "log": log, "find_first_valid": True}
        tune_cutlass_kernels(partition_for_cutlass(MODEL), 90, **options)
        return entries_of(log)

    return tune


def entries_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_kernels_compile_here_and_are_timed_there(tracker, tune_with_mock_gpu):
    entries = tune_with_mock_gpu(tracker)
    assert [entry["gpu"] for entry in entries] == ["Remote GPU"] * 2
    assert all(timing["us"] for entry in entries for timing in entry["timings"])


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ('TVM_FFI_THROW(RuntimeError) << "bad address"', "bad address"),
        ("tvm_cutlass::end_process()", "hung or ended"),
        ("raise(SIGSEGV)", "hung or ended"),
    ],
    ids=["error", "hang", "crash"],
)
def test_the_search_and_the_servers_outlive_a_faulty_kernel(
    tracker, tune_with_mock_gpu, fault, report
):
    with pytest.warns(UserWarning, match=f"Dropped .*{report}"):
        entries = tune_with_mock_gpu(tracker, fault)
    was_timed = [bool(timing["us"]) for entry in entries for timing in entry["timings"]]
    assert sorted(was_timed) == [False, True, True]


def test_a_server_that_stops_is_reported_and_not_waited_for(tune_with_mock_gpu):
    with tracker_with_servers(2) as tracker, pytest.raises(CutlassError, match="has stopped"):
        tune_with_mock_gpu(tracker, "raise(SIGKILL)")


def test_tuning_goes_on_without_a_server_that_another_client_holds(tracker, tune_with_mock_gpu):
    held = [Servers(tracker).request()]
    # Ends the wait that this test guards against.
    giving_up = threading.Timer(300, held.clear)
    giving_up.start()
    try:
        assert len(tune_with_mock_gpu(tracker)) == 2
        assert held
    finally:
        giving_up.cancel()
        held.clear()


def test_tuning_takes_every_free_server(tune_with_mock_gpu, monkeypatch):
    request, requests = Servers.request, []
    monkeypatch.setattr(Servers, "request", lambda self: requests.append(self) or request(self))
    with tracker_with_servers(2) as tracker:
        tune_with_mock_gpu(tracker)
    assert len(requests) == 2


def test_a_key_that_no_server_has_is_named(tracker):
    others = tracker.replace("gpus", "others")
    with pytest.raises(CutlassError, match=r"no server with the key 'others'.*--no-fork"):
        tune_cutlass_kernels(partition_for_cutlass(MODEL), 90, tracker=others)


@pytest.mark.gpu
def test_a_real_gpu_checks_times_and_settles_over_rpc(tracker, tmp_path):
    gpu, log = gpu_info(), tmp_path / "log"
    tune_cutlass_kernels(partition_for_cutlass(MODEL), gpu.sm, tracker=tracker, log=log)
    entries = entries_of(log)
    assert {entry["gpu"] for entry in entries} == {gpu.name}
    assert [entry["in_model"] for entry in entries] == [False, False, True, True]
    assert all(timing["us"] for entry in entries for timing in entry["timings"])
