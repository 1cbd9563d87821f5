"""What a model's own code keeps wide or narrow stays so through `compile_model`."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc.frontend import from_huggingface, precision
from zoo.programs import assert_close, program, random_array, workloads_of


def test_t5s_residual_may_outgrow_float16(serve):
    model = models.tiny_model("t5", hidden=64)
    for block in model.encoder.block:
        block.layer[1].DenseReluDense.wo.weight.data *= 5e4
    inputs = models.sample_inputs(model, 2, 16)
    (found,) = serve(*from_huggingface(model, 2, 16))(**inputs)
    expected = models.run_torch(model, inputs)["last_hidden_state"]
    assert models.relative_error(found, expected) < 3e-3


def test_a_models_own_casts_to_float32_are_kept(serve):
    def body(x, weight, gain):
        wide = op.matmul(op.astype(x, "float32"), op.astype(weight, "float32"))
        return op.astype(op.nn.rms_norm(wide, op.astype(gain, "float32"), [-1]), "float16")

    params = {"x1": np.full((64, 64), 300, "float16"), "x2": np.ones(64, "float16")}
    mod = program(body, (4, 64), (64, 64), (64,), num_input=1)
    (found,) = serve(*precision.convert(mod, params, "float16"))(x0=np.full((4, 64), 300, "f2"))
    np.testing.assert_array_equal(found, 1)


def test_a_scalar_is_not_rounded_to_16_bits(serve):
    mod = program(lambda x: x - relax.const(1000.25), (8,), dtype="float32")
    (found,) = serve(*precision.convert(mod, {}, "float16"))(x0=np.full(8, 1000, "float16"))
    np.testing.assert_array_equal(found, -0.25)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_finite_mask_swallows_the_scores_of_a_row_that_it_hides(serve, dtype):
    def body(q, k, v, mask):
        bias = (relax.const(1.0) - mask) * relax.const(-3.4e38)
        return op.matmul(op.nn.softmax(op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])) + bias), v)

    mod = program(body, *[(1, 1, 2, 8)] * 3, (1, 1, 1, 2), dtype="float32")
    second_key = np.ones((1, 1, 2, 8)) * [[0], [1]]
    arrays = np.ones((1, 1, 2, 8)), second_key, second_key, np.zeros((1, 1, 1, 2))
    run = serve(*precision.convert(mod, {}, dtype))
    (found,) = run(**{f"x{n}": array.astype(dtype) for n, array in enumerate(arrays)})
    np.testing.assert_array_equal(found.astype(float), 0.5)


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize(("dtype", "wide"), [("float8_e4m3fn", "float32"), ("int8", "int32")])
def test_8_bit_weights_stay_8_bit(serve, dtype, wide, is_transposed):
    def body(x, weight):
        weight = op.astype(weight, wide)
        return op.matmul(op.astype(x, wide), op.permute_dims(weight) if is_transposed else weight)

    random = np.random.default_rng(0)
    x, weight = (random_array(random, shape, dtype, 4) for shape in ((40, 128), (128, 128)))
    mod, params = program(body, x.shape, weight.shape, dtype=dtype, num_input=1), {}
    params["x1"] = weight.astype(dtype)
    (gemm,) = models.workloads_in(mod, params)
    assert [view.dtype for view in gemm.inputs] == [dtype, dtype]
    (found,) = serve(mod, params)(x0=x.astype(dtype))
    assert_close(found, x @ (weight.T if is_transposed else weight), "float16")


def test_only_weights_that_are_known_to_be_written_are_read_before_the_wait():
    mod = program(op.linear, (8, 64), (64, 64), num_input=1)
    params = {"x1": np.ones((64, 64), "float16")}
    bound = relax.transform.BindParams("main", {"x1": tvm.runtime.tensor(params["x1"])})(mod)
    gemms = *workloads_of(mod), *workloads_of(bound), *models.workloads_in(mod, params)
    assert [gemm.signature.buffers[gemm.b.buffer].is_early for gemm in gemms] == [False, True, True]
