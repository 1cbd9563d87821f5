"""The MetaSchedule peer of `tvm-cutlass bench`, with made-up times in place of a GPU's."""

from tvm.ir.utils import derived_object
from tvm.relax import op
from tvm.s_tir import meta_schedule as ms

from tests.support.programs import program
from tvm_cutlass_byoc.bench import tuned


@derived_object
class EverFaster(ms.runner.PyRunner):
    calls = 0

    def run(self, inputs):
        self.calls += 1
        return [ms.runner.LocalRunnerFuture(res=[1 / (10 + self.calls)]) for _ in inputs]


def test_tensor_cores_and_reductions_build_together_and_the_search_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "_runner", EverFaster)
    monkeypatch.setattr(tuned, "_POPULATION", 8)
    mod = program(lambda x, w: op.nn.softmax(op.matmul(x, w)), (64, 128), (128, 512), num_input=1)
    for trials in (2, 4):
        result = tuned.build_tuned(mod, 90, tmp_path / "tuned.so", tmp_path / "database", trials)
        assert (result.trials, result.trials_run, result.kernels_won) == (trials, trials, 2)
    assert "wmma" in (tmp_path / "database/database_tuning_record.json").read_text()
