"""The MetaSchedule peer of `tvm-cutlass bench`, with made-up times in place of a GPU's."""

import pytest
import tvm
from tvm import relax
from tvm.ir.utils import derived_object
from tvm.relax import op
from tvm.relax.backend.cuda.pipeline import legalize_passes
from tvm.s_tir import meta_schedule as ms

from tvm_cutlass_byoc.backend import library
from tvm_cutlass_byoc.cli.bench import trials, tuned
from tvm_cutlass_byoc.runtime.device import require_gpu
from zoo.programs import program


@derived_object
class EverFaster(ms.runner.PyRunner):
    calls = 0

    def run(self, inputs):
        self.calls += 1
        return [ms.runner.LocalRunnerFuture(res=[1 / (10 + self.calls)]) for _ in inputs]


def test_tensor_cores_and_reductions_build_together_and_the_search_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "local_runner", EverFaster)
    monkeypatch.setattr(tuned, "agree", lambda *_: True)
    monkeypatch.setattr(tuned, "_POPULATION", 8)
    mod = program(lambda x, w: op.nn.softmax(op.matmul(x, w)), (64, 128), (128, 512), num_input=1)
    for count in (2, 4):
        result = tuned.build_tuned(mod, 90, tmp_path / "tuned.so", tmp_path / "database", count)
        assert (result.trials, result.trials_run, result.kernels_won) == (count, count, 2)
    assert "wmma" in (tmp_path / "database/database_tuning_record.json").read_text()

    monkeypatch.setattr(tuned, "agree", lambda *_: False)
    result = tuned.build_tuned(mod, 90, tmp_path / "tuned.so", tmp_path / "database", 4)
    assert (result.trials, result.kernels_won) == (4, 0)

    monkeypatch.setattr(tuned, "agree", lambda *_: True)
    other = program(op.nn.softmax, (32, 256), num_input=1)
    result = tuned.build_tuned(other, 90, tmp_path / "tuned.so", tmp_path / "database", 2)
    assert (result.trials, result.trials_run, result.kernels_won) == (2, 2, 1)


@pytest.mark.gpu
def test_a_schedule_with_other_results_is_caught():
    sm = require_gpu(0).sm
    target = library.cuda_target(sm)

    def kernel(operator):
        mod = program(operator, (64, 64), (64, 64))
        with target:
            mod = tvm.transform.Sequential(legalize_passes(target))(mod)
        (function,) = (f for f in mod.functions.values() if not isinstance(f, relax.Function))
        return tvm.IRModule({"main": function.with_attr("global_symbol", "main")})

    right, wrong = kernel(op.add), kernel(op.subtract)
    assert trials.agree(right, right, target, trials.Builder(sm))
    assert not trials.agree(wrong, right, target, trials.Builder(sm))
