"""Tuning through a real tracker and real servers on loopback. Only the GPU is a mock."""

import json
import time
from pathlib import Path

import pytest
from tvm import rpc
from tvm.relax import op
from tvm.rpc.tracker import Tracker

from tests.support.programs import program
from tvm_cutlass_byoc import CutlassError, partition_for_cutlass, tune_cutlass_kernels
from tvm_cutlass_byoc.codegen import locate, toolchain
from tvm_cutlass_byoc.profiler.libraries import Libraries

LOOPBACK = "127.0.0.1"
MODEL = program(lambda x, a, b: op.linear(op.linear(x, a), b), (64, 64), (128, 64), (64, 128))


@pytest.fixture(scope="module")
def address():
    tracker = Tracker(LOOPBACK, port=39190, port_end=39290, silent=True)
    place = LOOPBACK, tracker.port
    servers = [
        rpc.Server(LOOPBACK, 39300, 39400, tracker_addr=place, key="gpus", silent=True)
        for _ in range(2)
    ]
    deadline = time.monotonic() + 60
    while len(rpc.connect_tracker(*place).summary()["server_info"]) < len(servers):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    yield f"{LOOPBACK}:{tracker.port}"
    for process in (*servers, tracker):
        process.terminate()


def test_kernels_compile_here_and_are_timed_there(address, tmp_path, monkeypatch):
    source, harness = Path(__file__).parents[1] / "support/mock_harness.cc", tmp_path / "harness.so"
    includes = [f"-I{folder}" for folder in locate.include_dirs()]
    toolchain.run_host_tool(
        "g++", "-std=c++20", "-shared", "-fPIC", *includes, source, "-o", harness
    )
    monkeypatch.setattr(Libraries, "harness", lambda _: harness)
    options = {"tracker": f"{address}/gpus", "log": tmp_path / "log", "find_first_valid": True}
    tune_cutlass_kernels(partition_for_cutlass(MODEL), 90, **options)
    entries = [json.loads(line) for line in options["log"].read_text().splitlines()]
    assert [entry["gpu"] for entry in entries] == ["Remote GPU"] * 2
    assert all(timing["us"] for entry in entries for timing in entry["timings"])


def test_a_key_that_no_server_has_is_named(address):
    with pytest.raises(CutlassError, match="no server with the key 'others'"):
        tune_cutlass_kernels(partition_for_cutlass(MODEL), 90, tracker=f"{address}/others")
