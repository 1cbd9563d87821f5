"""quantize="float8", against PyTorch in fp32."""

from contextlib import closing

import numpy as np
import pytest
from tvm.relax import op

from tests.kernels.passes import test_modern_encoders
from tests.support import models
from tvm_cutlass_byoc import CutlassError, compile_model, load, tune_cutlass_kernels
from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.compiling import as_compiled, calibrated, simulate
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.kernels import estimates, fallback
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler.libraries import Libraries
from tvm_cutlass_byoc.profiler.timer import KernelTimer
from tvm_cutlass_byoc.report import report_on
from tvm_cutlass_byoc.workloads import Attention, Gemm
from zoo.programs import program

OPTIONS = Options(90, tune=False, quantize="float8")
RANGES = (1, 3), (1, 48)


def tiny(family):
    if family != "bert":
        return test_modern_encoders.tiny(family)
    return models.tiny_model("bert", hidden_size=128, intermediate_size=256, initializer_range=0.05)


# An sm_89 build runs on every later GPU.
@pytest.fixture(params=[None, *(pytest.param(sm, marks=pytest.mark.gpu) for sm in (89, 90))])
def build(request, tmp_path):
    """Returns the references' run of a model, and what is to be held to it."""

    def build(mod, params, calibration=None, drop_padding=False):
        batches = calibration and list(calibration)
        recipe = calibrated(mod, params, OPTIONS, batches and iter(batches)).recipe
        reference = simulate(mod, params, OPTIONS, drop_padding, recipe)
        if not request.param:
            return reference, reference
        settings = {"drop_padding": drop_padding, "calibration": batches, "tune": False}
        compile_model(mod, params, tmp_path, request.param, quantize="float8", **settings)
        return reference, load(tmp_path)

    return build


@pytest.mark.parametrize(
    ("family", "drop_padding"),
    [("bert", False), ("bert", True), ("qwen3", True), ("modernbert", False)],
)
def test_an_encoder_loses_what_fp8_should(build, family, drop_padding):
    model = tiny(family)
    inputs = models.sample_inputs(model, 3, 40)
    kept = inputs["attention_mask"] == 1
    expected = models.run_torch(model, inputs)["last_hidden_state"][kept]
    runs = build(*from_huggingface(model, *RANGES), drop_padding=drop_padding)
    simulated, found = (models.relative_error(run(**inputs)[0][kept], expected) for run in runs)
    assert 0.01 < simulated < 0.15
    assert found < 1.2 * simulated


@pytest.mark.gpu
def test_the_profiler_keeps_a_kernel_that_rounds_to_the_next_value():
    """Two attention kernels differ in their last bits, and so now and then by a step of fp8."""
    workloads = models.workloads_in(*from_huggingface(tiny("bert"), 32, 256), quantize="float8")
    attention = next(each for each in workloads if isinstance(each, Attention))
    assert attention.outputs[0].dtype == "float8_e4m3fn"
    options = Options.parse({})
    best, plainest = next(iter(estimates(attention, options))), fallback(attention, options)
    libraries = Libraries(options)
    libraries.add(unit_for(attention, config, options) for config in (best, plainest))
    with closing(KernelTimer(options, libraries)) as timer:
        assert timer.faults(attention, (), [best], plainest) == {}


@pytest.mark.parametrize("family", ["bert", "nomic", "qwen3"])
def test_every_fusion_stays_and_no_conversion_is_a_call(family):
    module = from_huggingface(tiny(family), 2, 32)
    plain, quantized = (models.workloads_in(*module, quantize=each) for each in (None, "float8"))
    assert [type(each) for each in quantized] == [type(each) for each in plain]
    parts = [part for each in quantized for part in each.parts or [each] if isinstance(part, Gemm)]
    # A pooler is a head, and a pre-norm model's first layer reads a lookup of TVM's.
    assert sum(each.a.dtype == "float16" for each in parts) <= 1
    assert "float32" not in {view.dtype for each in parts for view in each.outputs}
    launches = (
        report_on(models.compiled(*module, quantize=each)).launches for each in (None, "float8")
    )
    assert len(next(launches)) >= len(next(launches))


def test_an_outlier_that_fills_a_norm_costs_its_row_nothing(build):
    """Rounded to fp8, 136 is 6% off. The scale of its row must be off alike."""

    def body(x, a, gain, b, c):
        return op.linear(op.nn.relu(op.linear(op.nn.rms_norm(op.linear(x, a), gain), b)), c)

    mod = program(body, (8, 64), (64, 64), (64,), (64, 64), (64, 64), num_input=1)
    eye = np.eye(64, dtype="float16")
    params = {"x1": eye, "x2": np.ones(64, "float16"), "x3": eye, "x4": eye}
    x = np.random.default_rng(0).standard_normal((8, 64)).astype("float16")
    x[:, 0] = 136
    found = build(mod, params, [{"x0": x}])[1](x0=x)[0]
    np.testing.assert_allclose(found[:, 0], 8, rtol=5e-3)


def chain(first, second):
    """Three dense layers, of which only the second can run in fp8."""

    def body(x, a, b, c):
        return op.linear(op.nn.relu(op.linear(op.linear(x, a) + x, b)), c)

    mod = program(body, ("rows", 64), *[(64, 64)] * 3, bounds={"rows": (1, 64)}, num_input=1)
    weights = (np.asarray(w, "float16") for w in (first, second, np.eye(64)))
    return mod, dict(zip(("x1", "x2", "x3"), weights, strict=True))


def test_scales_follow_calibration_and_larger_values_saturate(build):
    random = np.random.default_rng(0)
    mod, params = chain(
        np.zeros((64, 64)), random.standard_normal((64, 64)) / 8 * (np.arange(64) > 0)[:, None]
    )
    x = (1000 * random.standard_normal((64, 64))).astype("float16")
    reference, run = build(mod, params, iter([{"x0": x[:9]}, {"x0": x[9:]}]))
    expected = np.maximum(x.astype(float) @ params["x2"].T, 0)
    found = run(x0=x)[0]
    assert models.relative_error(found, expected) < 0.05
    assert not found[:, 0].any()
    large = np.full((1, 64), 60000, "float16")
    assert np.isfinite(reference(x0=large)[0]).all()
    if run is not reference:
        with pytest.raises(CutlassError, match="'x0' held a value past") as raised:
            run(x0=large)
        assert np.isfinite(raised.value.outputs[0]).all()


def test_a_layer_that_would_lose_too_much_keeps_16_bits():
    """Its weights sum to zero, and its input is mostly a constant, so the product cancels."""
    random = np.random.default_rng(0)
    second = random.standard_normal((64, 64))
    mod, params = chain(np.zeros((64, 64)), second - second.mean(1, keepdims=True))
    recipe = calibrated(
        mod, params, OPTIONS, [{"x0": 20 + random.standard_normal((64, 64))}]
    ).recipe
    report = report_on(as_compiled(mod, params, OPTIONS, recipe=recipe))
    reasons = sorted(line.rpartition(": ")[2][:13] for line in report.unfused)
    assert reasons == ["it is a head,", "it would lose", "no kernel of "]
    assert all(" float16 " in line for line in report.offloaded)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sm": 86, "quantize": "float8"}, "sm 86 has no fp8 tensor cores"),
        ({"quantize": "int8"}, "it must be 'float8'"),
        ({"calibration": [{}]}, 'Pass quantize="float8" too'),
        ({"quantize": "float8", "calibration": []}, "one or more dicts"),
        ({"quantize": "float8", "calibration": {"x0": 1}}, "one or more dicts"),
        ({"quantize": "float8", "calibration": ["A text."]}, "one or more dicts"),
        ({"quantize": "float8", "calibration": [{"x": np.ones((1, 64))}]}, "x0 is missing"),
    ],
)
def test_a_mistake_is_named(settings, message, tmp_path):
    with pytest.raises(CutlassError, match=message):
        compile_model(*chain(np.eye(64), np.eye(64)), tmp_path / "out", **{"sm": 90, **settings})
    assert not (tmp_path / "out").exists()


def test_a_partitioned_module_cannot_be_quantized():
    with pytest.raises(CutlassError, match="Only compile_model and optimize"):
        tune_cutlass_kernels(program(op.matmul, (16, 16), (16, 16)), 90, quantize="float8")
