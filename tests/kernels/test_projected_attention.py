"""Attention inside the GEMM that projects its queries, keys and values."""

import itertools

import numpy as np
import pytest
from tvm.relax import op

from tests.kernels.test_attention import causal, windowed
from tests.support import models
from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.kernels.attention.projected import HopperProjectedAttention
from tvm_cutlass_byoc.report import report_on
from zoo.programs import assert_close, program, random_array
from zoo.saved_models import import_by

RANGES = (1, 130), (1, 160)
# A wave of whole tiles, two of ragged ones, short tiles, and two sizes that take two kernels.
SIZES = (40, 128), (125, 101), (3, 64), (20, 37), (2, 128), (40, 129)
# An sm_80 build joins nothing, so that backend is left out.
ON_HOPPER = pytest.mark.parametrize(
    "serve", ["reference", pytest.param("native", marks=pytest.mark.gpu)], indirect=True
)


def is_joined(program, **sizes):
    configs = (config for _, config in program.launches("main", sizes))
    return any(isinstance(config, HopperProjectedAttention) for config in configs)


def is_spread(program, **sizes):
    return any(getattr(config, "is_spread", 0) for _, config in program.launches("main", sizes))


@ON_HOPPER
@pytest.mark.parametrize(
    ("way", "family", "ranges", "heads"),
    [
        ("huggingface", "bert", RANGES, 2),
        ("huggingface", "gpt2", None, 2),
        ("huggingface", "mpnet", None, 4),
        ("onnx-torchscript", "bert", None, 4),
        ("relay-onnx", "bert", None, 2),
    ],
)
def test_a_joined_model_agrees_with_pytorch(serve, way, family, ranges, heads, tmp_path):
    model = models.tiny_model(family, hidden=128, heads=heads)
    requests = [models.sample_inputs(model, *size) for size in (SIZES if ranges else [(50, 99)])]
    mod, params = import_by(way, model, requests[0], tmp_path, ranges)
    assert is_joined(models.compiled(mod, params), batch=40, seq=128)
    run = serve(mod, params)
    for inputs in requests:
        for found, expected in zip(
            run(**inputs), models.run_torch(model, inputs).values(), strict=True
        ):
            assert models.relative_error(found, expected) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "heads", "drop_padding"),
    [
        ("bert", 12, False),
        ("bert", 24, False),
        ("bert", 12, True),
        ("bert", 24, True),
        ("gpt2", 12, False),
        ("mpnet", 12, True),
    ],
)
def test_a_cluster_for_each_head_agrees_with_pytorch(family, heads, drop_padding, tmp_path):
    model = models.tiny_model(family, hidden=768, heads=heads)
    module = from_huggingface(model, (1, 2), (1, 128))
    compiled = models.compiled(*module, drop_padding=drop_padding)
    run = load(compile_model(*module, tmp_path, tune=False, check=False, drop_padding=drop_padding))
    for batch, seq in (1, 128), (1, 65), (1, 64), (2, 37), (1, 1):
        assert is_spread(compiled, batch=batch, seq=seq)
        for length in seq, seq // 3 + 1:
            kept = np.arange(seq) < np.array([[length], [seq]])[:batch]
            inputs = models.sample_inputs(model, batch, seq) | {
                "attention_mask": kept.astype("int64")
            }
            expected = next(iter(models.run_torch(model, inputs).values()))
            assert models.relative_error(run(**inputs)[0][kept], expected[kept]) < 3e-3


@ON_HOPPER
@pytest.mark.parametrize(
    ("dtype", "depth", "head", "window"),
    [("bfloat16", 896, 64, 200), ("bfloat16", 1000, 32, 9), ("float16", 776, 64, 70)],
)
def test_a_cluster_attends_within_a_window_at_any_depth(serve, dtype, depth, head, window):
    def body(x, weight):
        parts = op.split(op.linear(x, weight), 3, axis=2)
        sizes = [*x.ty.shape.values[:2], 192 // head, head]
        return windowed(window)(*(op.reshape(parts[n], sizes) for n in range(3)))

    random = np.random.default_rng(0)
    weight = random_array(random, (3 * 192, depth), dtype, depth**-0.5)
    mod = program(
        body, (1, "s", depth), weight.shape, dtype=dtype, bounds={"s": (1, 128)}, num_input=1
    )
    params = {"x1": weight.astype(dtype)}
    compiled, run = models.compiled(mod, params), serve(mod, params)
    for seq in 128, 77, 64, 1:
        assert is_spread(compiled, s=seq)
        x = random_array(random, (1, seq, depth), dtype)
        packed = (x @ weight.T).astype(dtype).astype(float)
        expected = causal(*packed.reshape(seq, 3, -1, head).swapaxes(0, 1), window)
        assert_close(run(x0=x.astype(dtype))[0][0].astype(float), expected, dtype)


def layer(batch=8, seq=128, head=64, order=(0, 1, 2), also_returns_it=False, sm=90, **settings):
    def body(x, weight):
        packed = op.linear(x, weight)
        parts = op.split(packed, 3, axis=2)
        sizes = [*x.ty.shape.values[:2], 1024 // head, head]
        result = op.nn.attention(*(op.reshape(parts[n], sizes) for n in order))
        return (result, packed) if also_returns_it else result

    mod = program(body, (batch, seq, 1024), (3072, 1024), num_input=1, **settings)
    return models.compiled(mod, {"x1": None}, sm=sm)


@pytest.mark.parametrize("batch", [2, 9])
def test_what_one_kernel_should_do_no_faster_stays_apart(batch):
    assert is_joined(layer())
    assert not is_joined(layer(batch))


def test_short_sequences_are_joined_within_one_wave():
    assert [is_joined(layer(batch, 50)) for batch in (3, 6, 9)] == [False, True, False]


def test_a_few_heads_are_spread_over_clusters():
    sizes = (1, 128), (2, 128), (2, 64), (3, 64), (1, 129)
    assert [is_spread(layer(*size)) for size in sizes] == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"seq": 129}, "at most 128 tokens"),
        ({"head": 16}, "heads of 64"),
        ({"order": (1, 0, 2)}, "Q, K and V in order"),
        ({"also_returns_it": True}, "another reader"),
        ({"dtype": "float32"}, "16-bit"),
        ({"sm": 80}, "Hopper"),
    ],
    ids=str,
)
def test_what_one_kernel_cannot_do_stays_apart_and_says_why(settings, reason):
    assert not is_joined(apart := layer(**settings))
    assert any(each.startswith("join") and reason in each for each in report_on(apart).unfused)


def test_a_dynamic_build_chooses_as_static_ones_do():
    dynamic = layer("b", "s", bounds={"b": (1, 64), "s": (1, 512)})
    (call,) = dynamic.calls()
    configs = dynamic.plans[call.workload].conditionals
    condition = " or ".join(each.condition(call.workload, dynamic.options) for each in configs)
    in_python = condition.replace("&&", "and").replace("/", "//")
    for b, s in itertools.product(range(1, 65), (1, 64, 100, 128, 129)):
        assert eval(in_python, {"size0": b, "size1": s}) == is_joined(dynamic, b=b, s=s)
