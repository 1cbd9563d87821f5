"""Whole networks through the sweep: nothing large is left to TVM, and the values are PyTorch's."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from tvm import relax
from tvm.relax import op

from tests.support import models
from tests.support.torch_ops import module_of
from tvm_cutlass_byoc import explain, partition_for_cutlass, tune_cutlass_kernels
from tvm_cutlass_byoc.backend.partitions import CONFIG, partitions, read_workload
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.kernels import Plan
from tvm_cutlass_byoc.workloads import stored
from zoo import programs


class Mixed(nn.Module):
    """Branches that meet in a concat, a group norm, squeeze-and-excite and a resizing."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(8, 32)
        self.branches = nn.ModuleList(
            [nn.Conv2d(32, 24, 1), nn.Conv2d(32, 40, 3, padding=1), nn.MaxPool2d(3, 1, 1)]
        )
        self.excite, self.head = nn.Conv2d(96, 96, 1), nn.Conv2d(96, 16, 1)

    def forward(self, x):
        x = F.silu(self.norm(self.stem(x)))
        x = torch.cat([branch(x) for branch in self.branches], 1)
        x = x * self.excite(x.mean((2, 3), keepdim=True)).sigmoid()
        x = self.head(F.interpolate(x, scale_factor=2, mode="bilinear"))
        return F.instance_norm(x).softmax(1)


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    model, x = Mixed().eval().requires_grad_(False), torch.randn(3, 16, 19, 21)
    models.perturb(model)
    shapes = {"x": ((1, 4), 16, 19, 21)}
    return from_torch(model, {"x": x}, dtype="float16", shapes=shapes), x, model(x)


def test_images_stay_channels_last_and_no_concat_copies(mixed):
    kernels = models.kernels_of(*mixed[0])
    assert kernels == models.kernels_of_a_script(*mixed[0])
    assert kernels == [
        *("copy", "conv2d_bias", "group_layer_norm", "dense_bias", "conv2d_bias", "max_pool"),
        *("column_mean", "dense_bias_sigmoid", "take_multiply_add", "dense_bias"),
        *("column_layer_norm", "softmax", "copy"),
    ]


def test_a_network_keeps_its_values(serve, mixed):
    module, x, expected = mixed
    assert models.relative_error(serve(*module)(x=x.numpy())[0], expected.numpy()) < 3e-3


def test_a_scripts_partitions_run_on_any_target(mixed):
    module, x, expected = mixed
    plain = partition_for_cutlass(*module, annotate_codegen=False)
    (found,) = models.run_llvm(plain, {"x": x.numpy()})
    assert models.relative_error(found, expected.numpy()) < 5e-3


def test_a_partition_is_read_from_its_body_too():
    def body(x, y):
        return op.mean(op.tanh(x), 1), op.concat([op.exp(x), y], 2)

    mod = partition_for_cutlass(programs.program(body, (4, 300, 24), (4, 300, 8)))
    assert len(partitions(mod)) == 2
    for _, function in partitions(mod):
        assert read_workload(function.without_attr("cutlass.workload")) == read_workload(function)


def test_relaxs_own_ops_mean_what_tvm_computes(offload, sweeps_small_tensors):
    def body(x, vector):
        last = op.permute_dims(x, [0, 2, 3, 1])
        modes = ("linear", "half_pixel"), ("linear", "align_corners")
        modes += (("nearest_neighbor", "asymmetric"),)
        return (
            op.nn.group_norm(x, vector, vector, 2, 1, [2, 3]),
            op.nn.group_norm(last, vector, vector, 4, 3, [1, 2]),
            op.nn.instance_norm(x, vector, vector, 1, [2, 3]),
            op.nn.adaptive_avg_pool2d(last, (1, 1), "NHWC"),
            *(op.image.resize2d(x, (10, 9), None, "NCHW", *mode) for mode in modes),
            op.stack([x, op.negative(x)], 2),
            op.repeat(x, 3, 2),
            op.tile(x, [2, 1]),
        )

    mod = programs.program(body, (2, 8, 5, 6), (8,), dtype="float32")
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in ((2, 8, 5, 6), 8)]
    assert set(explain(partition_for_cutlass(mod)).other_ops) <= {"reshape"}
    expected = models.run_llvm(mod, dict(zip(("x0", "x1"), arrays, strict=True)))
    for found, values in zip(offload(mod)(*arrays), expected, strict=True):
        programs.assert_close(found, values, "float32")


def test_an_infinite_maximum_that_tvm_finds_survives_a_second_partitioning():
    mod = programs.program(lambda x: op.max(x, 1), (2, 2), dtype="float32")
    (found,) = models.run_llvm(partition_for_cutlass(mod), {"x0": [[-np.inf] * 2, [np.inf, 0]]})
    assert found.tolist() == [-np.inf, np.inf]


def test_a_tuned_concat_keeps_the_plans_of_its_parts():
    def body(x, weight):
        return op.concat([x, op.matmul(x, weight)], 1)

    mod = partition_for_cutlass(programs.program(body, (512, 64), (64, 64)))
    ((_, function),) = partitions(tune_cutlass_kernels(mod, 90, tune=False)[0])
    assert len(Plan.from_text(str(function.attrs[CONFIG])).parts) == 2


def test_a_norm_of_the_first_format_is_read():
    def body(ids, table, gain):
        return op.nn.rms_norm(op.take(table, ids, 0), gain, -1)

    (norm,) = programs.workloads_of(programs.program(body, (3, "int64"), (9, 16), (16,)))
    _, old = json.loads(stored.to_text(norm))
    for name in "op", "axis", "keeps_shape", "group", "branches":
        del old[name]
    for source in (*old["prologue"]["sources"], *old["epilogue"]["sources"]):
        source |= {"indices": next((x["view"] for x in source["indices"]), None), "wraps": False}
    assert stored.from_text(json.dumps([1, old | {"subtracts_mean": False}])) == norm


def test_an_epilogue_stores_no_term_that_a_reduction_can_redo():
    def body(x, weight):
        y = op.astype(op.nn.gelu(op.matmul(x, weight)), "float32")
        return y / op.sqrt(op.sum(y * y, 0))

    dense, norm = models.workloads_in(programs.program(body, (512, 64), (64, 64)), {})
    assert [view.dtype for view in dense.outputs] == ["float16"]
    assert norm.label == "column_sum"


def response_norm(x):
    size = torch.linalg.vector_norm(x.float(), dim=1, keepdim=True)
    return (x.float() * (size / size.mean(2, keepdim=True))).to(x.dtype)


def cosine_attention(x):
    q, k, v = (each.unflatten(2, (2, 16)).transpose(1, 2) for each in x.chunk(3, 2))
    q, k = (F.normalize(each.float(), dim=3).to(x.dtype) for each in (q, k))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def attention_in_one_window(x):
    q, k, v = x.reshape(len(x), -1, 1, 3, 2, 16).permute(3, 0, 4, 2, 1, 5)
    return ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 3)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (response_norm, ["column_sum", "divide_multiply"]),
        (cosine_attention, ["sum", "sum", "attention"]),
        (attention_in_one_window, ["attention"]),
    ],
)
def test_no_view_or_widening_cast_is_stored(serve, function, kernels):
    x = torch.randn(4, 200, 96, generator=torch.Generator().manual_seed(0)).half()
    module = from_torch(module_of(function), (x,))
    assert [x for x in models.kernels_of(*module) if not x.startswith("tvm:")] == kernels
    (found,) = serve(*module)(x=x.numpy())
    assert models.relative_error(found, function(x.float()).numpy()) < 2e-3


def into_windows(x):
    rows = F.pad(F.layer_norm(x, x.shape[-1:]), (0, 0, 0, 2, 0, 1), value=0.5).roll(2, 1)
    return rows.unflatten(2, (-1, 4)).unflatten(1, (-1, 4)).transpose(2, 3).flatten(0, 2)


def out_of_windows(x):
    image = x.unflatten(2, (2, 7)).unflatten(1, (5, 3)).permute(0, 3, 2, 1, 4, 5).reshape(x.shape)
    return F.layer_norm(image, x.shape[-1:]) + x


@pytest.mark.parametrize("function", [into_windows, out_of_windows])
def test_a_norm_writes_and_reads_windows_in_place(serve, function):
    x = torch.randn(3, 15, 14, 96, generator=torch.Generator().manual_seed(0)).half()
    module = from_torch(module_of(function), (x,), {"x": [(1, 3), 15, 14, 96]})
    assert models.kernels_of(*module) == ["embedding_layer_norm"]
    run = serve(*module)
    for each in x, x[:1]:
        (found,) = run(x=each.numpy())
        assert models.relative_error(found, function(each.float()).numpy()) < 1e-3


def test_common_powers_keep_their_edge_cases(on_kernels, sweeps_small_tensors):
    exponents = 2, 3, 4, -1, 0.5, -0.5, 1.5
    mod = programs.program(
        lambda x: tuple(op.power(x, relax.const(n, "float32")) for n in exponents),
        (8,),
        dtype="float32",
    )
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan, -3, 1e-3, 7])
    with np.errstate(all="ignore"):
        for found, n in zip(on_kernels(mod)(x), exponents, strict=True):
            np.testing.assert_allclose(found, np.power(x, np.full(8, n, "float32")), rtol=1e-6)


def test_a_tensor_that_a_kernel_reads_is_computed_once():
    def body(x, weight):
        y = op.nn.softmax(x, 0) * x
        return op.nn.softmax(op.matmul(y, weight), 0) + y

    kernels = models.kernels_of(programs.program(body, (512, 64), (64, 64)), {})
    assert kernels == ["column_softmax", "dense", "column_softmax"]


def test_small_tensors_and_integers_stay_with_tvm():
    def body(x, ids):
        return op.tanh(op.sum(x, 0)), ids + relax.const(1, "int64")

    mod = programs.program(body, (16, 64), (1 << 20, "int64"))
    assert all(name.startswith("tvm:") for name in models.kernels_of(mod, {}))


@pytest.mark.parametrize(("high", "is_ours"), [(1000, False), (100_000, True)])
def test_a_derived_size_is_small_by_its_bounds(high, is_ours):
    def body(x):
        return op.tanh(op.concat([x, op.ones((1,), "float16")]))

    (first, *_) = models.kernels_of(programs.program(body, ("n",), bounds={"n": (1, high)}), {})
    assert first.startswith("tvm:") != is_ours


def test_a_refusal_has_its_reason():
    mod = programs.program(lambda x: op.sum(x, [0, 2]), (64, 64, 64))
    (reason,) = explain(partition_for_cutlass(mod)).unfused
    assert reason.endswith("the axes that it reduces do not merge into one")
