"""Attention inside the GEMM that projects its queries, keys and values."""

import itertools

import pytest
from tvm.relax import op

from tests.support import models
from tests.support.programs import program
from tests.support.saved_models import import_by
from tvm_cutlass_byoc import compile_model, load, partition_for_cutlass
from tvm_cutlass_byoc.configs import HopperProjectedAttention
from tvm_cutlass_byoc.deploy.joining import join_projections
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.patterns import partitions, read_workload
from tvm_cutlass_byoc.pipeline import partition_as_served
from tvm_cutlass_byoc.workloads import ProjectedAttention

RANGES = (1, 130), (1, 160)
# One wave of whole tiles, two waves of ragged ones, and two sizes that take two kernels.
SIZES = (40, 128), (125, 101), (2, 128), (40, 129)


def joined_in(mod, sm=90):
    workloads = (read_workload(f) for _, f in partitions(join_projections(mod, Options(sm))))
    return [workload for workload in workloads if isinstance(workload, ProjectedAttention)]


def with_references(mod, params, _folder):
    return models.serve_on_cpu(mod, params)


def with_kernels(mod, params, folder):
    return load(compile_model(mod, params, folder / "compiled", tune=False))


@pytest.mark.parametrize(
    "build", [with_references, pytest.param(with_kernels, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("way", "family", "ranges"),
    [
        ("huggingface", "bert", RANGES),
        ("huggingface", "gpt2", None),
        ("huggingface", "mpnet", None),
        ("onnx-torchscript", "bert", None),
        ("relay-onnx", "bert", None),
    ],
)
def test_a_joined_model_agrees_with_pytorch(build, way, family, ranges, tmp_path):
    model = models.tiny_model(family, hidden=128)
    requests = [models.sample_inputs(model, *size) for size in (SIZES if ranges else [(50, 99)])]
    mod, params = import_by(way, model, requests[0], tmp_path, ranges)
    assert joined_in(partition_as_served(mod, params))
    run = build(mod, params, tmp_path)
    for inputs in requests:
        for found, expected in zip(
            run(**inputs), models.run_torch(model, inputs).values(), strict=True
        ):
            assert models.relative_error(found, expected) < 3e-3


def layer(batch=8, seq=128, head=64, order=(0, 1, 2), also_returns_it=False, **settings):
    def body(x, weight):
        packed = op.linear(x, weight)
        parts = op.split(packed, 3, axis=2)
        sizes = [*x.ty.shape.values[:2], 1024 // head, head]
        result = op.nn.attention(*(op.reshape(parts[n], sizes) for n in order))
        return (result, packed) if also_returns_it else result

    return partition_for_cutlass(program(body, (batch, seq, 1024), (3072, 1024), **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"batch": 1},
        {"batch": 9},
        {"seq": 129},
        {"head": 32},
        {"order": (1, 0, 2)},
        {"also_returns_it": True},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_what_one_kernel_cannot_do_faster_stays_apart(settings):
    assert joined_in(layer())
    assert not joined_in(layer(**settings))


def test_only_hopper_joins():
    assert not joined_in(layer(), sm=80)


def test_a_dynamic_build_chooses_as_static_ones_do():
    (workload,) = joined_in(layer("b", "s", bounds={"b": (1, 64), "s": (1, 512)}))
    condition = HopperProjectedAttention.condition(workload, ["b", "s"])
    in_python = condition.replace("&&", "and").replace("/", "//")
    for b, s in itertools.product(range(1, 65), (1, 64, 100, 128, 129)):
        expected = HopperProjectedAttention.may_win(workload.at((b, s)))
        assert eval(in_python, {"b": b, "s": s}) == expected
