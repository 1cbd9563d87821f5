"""`explain` says why each fusion was not made, and counts what a call launches."""

import pytest
from tvm import relax
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc import explain, num_cutlass_partitions, partition_for_cutlass
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.report import report_on
from tvm_cutlass_byoc.stages import STAGES
from zoo.programs import program


@pytest.fixture(scope="module")
def bert():
    return from_huggingface(models.tiny_model(hidden=64, heads=4), 2, 16)


@pytest.mark.parametrize(
    "reason",
    [
        "fold norm: layer_norm(float16[2, 16, 64], float16[64], float16[64]): its rows do not come",
        "join to its producer: attention_mask float16 batch=2 heads=4 queries=16 keys=16 head=16",
        "it could be dropped, but drop_padding was not asked for",
    ],
)
def test_each_kind_of_fusion_says_why_it_was_not_made(bert, reason):
    assert reason in str(report_on(models.compiled(*bert)))


def test_layers_that_stay_apart_say_why():
    def body(x, first, second):
        return op.nn.relu(op.linear(x, first)), op.linear(x, second)

    mod = program(body, (8, 32), (32, 32), (16, 32))
    (reason,) = explain(partition_for_cutlass(mod)).unfused
    assert reason.startswith("merge dense layers")


def test_the_launches_include_tvms_and_a_gemms_helpers(bert):
    compiled = models.compiled(*bert, sm=80)
    launches = report_on(compiled).launches
    moments = sum("moments" in call.workload.label for call in compiled.calls("main"))
    assert [name for name in launches if name.startswith("tvm:")]
    assert len(launches) == len(models.kernels_of(*bert, sm=80)) + moments
    assert f"Launches of a call: {len(launches)}," in str(report_on(compiled))


def test_one_option_dumps_the_graph_after_each_stage(bert, tmp_path):
    models.compiled(*bert, dump_dir=str(tmp_path))
    dumps = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.iterdir())}
    assert list(dumps) == [stage.name for stage in STAGES]
    assert "cutlass.moments" in dumps["fold_norms"]
    assert "cutlass.dense_bias" in dumps["partition"]
    assert "def prepare_weights" in dumps["lift_weights"]


def test_code_with_effects_is_partitioned_and_keeps_equal_tensors_apart():
    x = relax.Var("x", relax.TensorType((8, 8), "float16"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x], pure=False):
        first, second = (builder.emit(op.matmul(x, x)) for _ in range(2))
        builder.emit(
            relax.Call(relax.ExternFunc("scribble"), [first], ty_args=[relax.TupleType([])])
        )
        builder.emit_func_output([first, second])
    assert num_cutlass_partitions(partition_for_cutlass(builder.get())) == 2


def test_an_unknown_shape_is_a_reason():
    x = relax.Var("x", relax.TensorType(ndim=2, dtype="float16"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(op.matmul(x, x)))
    (reason,) = explain(partition_for_cutlass(builder.get())).declined
    assert "R.match_cast" in reason
