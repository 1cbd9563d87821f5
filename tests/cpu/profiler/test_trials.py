"""A kernel on trial serves only where tuning has checked it, on a mock of the GPU."""

import struct

import pytest
from tvm.relax import op

from tests.support.mock_harness import MockHarness, kernel_of
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.kernels import on_trial
from tvm_cutlass_byoc.kernels.gemm.collective import CollectiveGemm
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler.search import plan_all
from zoo.programs import program, workloads_of

OPTIONS = {"sm": 90, "collectives": True}


def dense(rows=1024):
    mod = program(op.linear, (rows, 128), (512, 128), num_input=1, bounds={"m": (896, 1024)})
    return workloads_of(mod)[0]


@pytest.fixture
def gpu(monkeypatch):
    """Every collective kernel is by far the fastest."""
    gpu = MockHarness().install(monkeypatch)
    gpu.collectives = [kernel_of(dense(), c) for c in on_trial(dense(), Options.parse(OPTIONS))]
    gpu.alone |= dict.fromkeys(gpu.collectives, 1)
    return gpu


@pytest.fixture
def serves(tmp_path):
    def serves(workload, **options):
        parsed = Options.parse(OPTIONS | {"log": tmp_path / "log"} | options)
        plan = plan_all([workload], parsed)[workload]
        configs = [*plan.configs, *dict(plan.timed).values()]
        return any(isinstance(config, CollectiveGemm) for config in configs)

    return serves


@pytest.mark.parametrize("rows", [1024, "m"])
def test_only_a_timing_chooses_it_and_only_on_request(gpu, serves, rows):
    assert not serves(dense(rows), tune=False)
    assert not serves(dense(rows), budget=0)
    assert not serves(dense(rows), collectives=False)
    assert serves(dense(rows))
    assert serves(dense(rows), tune=False)
    assert not serves(dense(rows), collectives=False)
    gpu.name = "Another GPU"
    with pytest.warns(UserWarning, match="Tune again"):
        assert not serves(dense(rows), tune=False)


@pytest.mark.parametrize(
    "is_wrong_at",
    [lambda m: True, lambda m: m % 2, lambda m: m == 1024],
    ids=["always", "when ragged", "at one size"],
)
def test_a_wrong_one_never_serves(gpu, serves, is_wrong_at):
    def run(steps, run=gpu.run):
        # The first operand's row count lies at this offset.
        (rows,) = struct.unpack_from("q", steps, 48 + 24)
        gpu.wrong = set(gpu.collectives if is_wrong_at(rows) else ())
        run(steps)

    gpu.run = run
    with pytest.warns(UserWarning, match="Dropped collective"):
        assert not serves(dense("m"))
    assert not serves(dense("m"), tune=False)
    assert not serves(dense("m"), budget=0)


def test_a_gpu_with_no_collectives_refuses_the_option():
    with pytest.raises(CutlassError, match="is for sm 90, 100, 103, and not 89"):
        Options.parse({"sm": 89, "collectives": True})
