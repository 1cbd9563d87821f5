"""The choice among finalists by the time of the whole model."""

from tvm.relax import op

from tvm_cutlass_byoc.kernels import estimates
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler.descent import descend
from zoo.programs import program, workloads_of


def test_two_changes_that_gain_only_together_are_kept():
    mod = program(lambda x, w, v: op.linear(op.linear(x, w), v), (128, 64), (512, 64), (256, 512))
    finalists = {each: list(estimates(each, Options(90)))[:4] for each in workloads_of(mod)}

    def seconds(choice):
        ranks = [configs.index(choice[each]) for each, configs in finalists.items()]
        return 90 if ranks == [2, 3] else 100 + sum(ranks)

    losses = descend(finalists, list(finalists), lambda choices: list(map(seconds, choices)))
    assert [list(each.values()).index(0) for each in losses.values()] == [2, 3]
