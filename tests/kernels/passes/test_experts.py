"""Mixtures of experts, from the router to the weighted sum."""

import copy

import numpy as np
import pytest
import torch

from tests.support import models
from tvm_cutlass_byoc.compiling import calibrated, simulate
from tvm_cutlass_byoc.frontend import from_huggingface, from_torch, sample
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.patterns import table
from tvm_cutlass_byoc.workloads import GroupedGemm, Router, TopK

RANGES = (1, 4), (1, 96)
EXPERTS, CHOSEN = 70, 3


def token_errors(found, model, inputs):
    """Each kept token's relative error against fp32."""
    expected = models.run_torch(model, inputs)["last_hidden_state"]
    kept = inputs["attention_mask"] == 1
    found, expected = found[kept].astype(float), expected[kept]
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_as_right_as_pytorch(run, model, dtype, sizes):
    """The quantile leaves out the few tokens whose experts nearly tie, and so differ."""
    narrow = copy.deepcopy(model).to(getattr(torch, dtype))
    ours, theirs = [], []
    for inputs in (models.sample_inputs(model, *each) for each in sizes):
        ours += [*token_errors(run(**inputs)[0], model, inputs)]
        theirs += [
            *token_errors(models.run_torch(narrow, inputs)["last_hidden_state"], model, inputs)
        ]
    assert np.quantile(ours, 0.8) <= 1.5 * np.quantile(theirs, 0.8)
    assert np.mean(np.array(ours) > 5 * np.median(theirs)) < 0.1


def tiny(family):
    return models.tiny_model(family, hidden=64)


@pytest.mark.parametrize("family", sorted(models.MIXTURES.keys() - {"phimoe"}))
def test_a_dynamic_build_groups_its_experts(serve, family):
    module = from_huggingface(model := tiny(family), *RANGES)
    workloads = models.workloads_in(*module)
    grouped = [(w.is_paired, bool(w.picked)) for w in workloads if isinstance(w, GroupedGemm)]
    assert grouped == [(True, True), (False, False)] * 2
    routers = [part for w in workloads for part in (w, *w.parts) if isinstance(part, TopK)]
    assert [router.shares != "none" for router in routers] == [True] * 2
    assert_as_right_as_pytorch(serve(*module), model, "float16", [(4, 96), (1, 1), (3, 37)])


def test_a_layer_norm_and_a_router_that_tvm_keeps(serve):
    module = from_huggingface(model := tiny("phimoe"), *RANGES)
    assert sum(isinstance(w, GroupedGemm) for w in models.workloads_in(*module)) == 4
    assert_as_right_as_pytorch(serve(*module), model, "float16", [(3, 37)])


@pytest.mark.parametrize("sizes", [(1, 1), (2, 31), (2, 50)])
def test_a_static_build_in_bfloat16(serve, sizes):
    module = from_huggingface(model := tiny("qwen3-moe"), *sizes, "bfloat16")
    assert_as_right_as_pytorch(serve(*module), model, "bfloat16", [sizes])


def test_a_layer_is_ten_launches_through_a_script_too():
    model = models.tiny_model("qwen3-moe", hidden=256, layers=3, head_dim=128)
    module = from_huggingface(model, 8, 512)
    names = [each.label for each in models.workloads_in(*module)]
    start, end = [n for n, name in enumerate(names) if "attention" in name][1:]
    assert end - start == 10
    kernels = models.kernels_of(*module)
    assert not any(name.startswith("tvm:") for name in kernels[kernels.index("top_k") :])
    assert len(models.kernels_of_a_script(*module)) == len(kernels)


@pytest.mark.parametrize(
    ("tokens", "kernels"), [(64, ["top_k_routing"]), (65, ["top_k", "routing"])]
)
def test_a_few_tokens_are_routed_in_one_launch(tokens, kernels):
    program = models.compiled(*from_huggingface(tiny("qwen3-moe"), 1, (1, 128)))
    names = [workload.label for workload, _ in program.launches("main", {"seq": tokens})]
    assert [name for name in names if "top_k" in name or "routing" in name] == kernels * 2


def test_float8_covers_the_experts():
    module = from_huggingface(model := tiny("mixtral"), *RANGES)
    options = Options(90, tune=False, quantize="float8")
    workloads = models.workloads_in(*module, quantize="float8")
    assert [w.b.dtype for w in workloads if isinstance(w, GroupedGemm)] == ["float8_e4m3fn"] * 4
    run = simulate(*module, options, recipe=calibrated(*module, options).recipe)
    inputs = models.sample_inputs(model, 3, 40)
    assert 0.01 < np.median(token_errors(run(**inputs)[0], model, inputs)) < 0.15


def test_float8_leaves_the_router_in_16_bits():
    model = models.tiny_model("mixtral", hidden=64, layers=1, num_local_experts=16)
    workloads = models.workloads_in(*from_huggingface(model, *RANGES), quantize="float8")
    place = next(n for n, each in enumerate(workloads) if isinstance(each, Router))
    router, _, experts = workloads[place - 1 : place + 2]
    assert (router.dtype, experts.dtype) == ("float16", "float8_e4m3fn")
    assert experts.picked


def scaled_to_one(x):
    shares, ids = x.softmax(-1).topk(CHOSEN)
    return shares / shares.sum(-1, keepdim=True), ids


def softmax_of_chosen(x):
    scores, ids = x.topk(CHOSEN)
    return scores.softmax(-1), ids


def of_other_scores(x):
    ids = x.topk(CHOSEN).indices
    return (2 * x).softmax(-1).gather(-1, ids), ids


def over_tokens(x):
    shares, ids = x.softmax(-1).topk(CHOSEN)
    return shares / shares.sum(0, keepdim=True), ids


# Each router, and the scores that its kernel takes a softmax over.
ROUTERS = {
    "plain": (lambda x: x.softmax(-1).topk(CHOSEN), "all"),
    "scaled to one": (scaled_to_one, "chosen"),
    "softmax of the chosen": (softmax_of_chosen, "chosen"),
    "sigmoid": (lambda x: x.sigmoid().topk(CHOSEN), "none"),
    "other scores": (of_other_scores, "none"),
    "scaled over tokens": (over_tokens, "all"),
}


class Routed(torch.nn.Module):
    def __init__(self, router):
        super().__init__()
        self.router, self.weight = router, torch.nn.Parameter(torch.randn(EXPERTS, 24, 16))

    def forward(self, x, scores):
        shares, ids = self.router(scores)
        products = self.weight[ids] @ x[:, None, :, None]
        return (products[..., 0] * shares[..., None]).sum(1), ids


def routed(name, rows=(1, 300)):
    torch.manual_seed(0)
    layer = Routed(ROUTERS[name][0]).requires_grad_(False)
    count = rows if isinstance(rows, int) else 9
    shapes = None if isinstance(rows, int) else {"x": [rows, 16], "scores": [rows, EXPERTS]}
    return layer, from_torch(layer, (torch.zeros(count, 16), torch.zeros(count, EXPERTS)), shapes)


def assert_routes(run, layer, rows):
    x, scores = torch.randn(rows, 16), torch.randn(rows, EXPERTS)
    scores[:, 40:50] = -torch.inf
    (found, ids), expected = run(x=x.numpy(), scores=scores.numpy()), layer(x, scores)
    np.testing.assert_array_equal(ids, expected[1])
    assert models.relative_error(found, expected[0]) < 1e-5


@pytest.mark.parametrize("name", ROUTERS)
def test_each_router_keeps_its_shares(serve, name):
    layer, module = routed(name)
    assert [w.shares for w in models.workloads_in(*module) if isinstance(w, TopK)] == [
        ROUTERS[name][1]
    ]
    run = serve(*module)
    for rows in (300, 1):
        assert_routes(run, layer, rows)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_first_of_equal_scores_wins_and_nan_is_largest(serve, dtype):
    layer = Routed(lambda x: (torch.ones(1, CHOSEN), x.topk(CHOSEN).indices))
    x, scores = torch.zeros(60, 16), torch.randn(60, EXPERTS).to(getattr(torch, dtype))
    scores[0], scores[1], scores[1, ::2], scores[2, -2:] = -torch.inf, 0.0, -0.0, torch.nan
    scores[3:20] = scores[3:20].round()
    scores[20:40] -= 8
    run = serve(*from_torch(layer.requires_grad_(False), (x, torch.zeros_like(scores))))
    _, ids = run(x=x.numpy(), scores=scores.float().numpy().astype(dtype))
    expected = scores.sort(stable=True, descending=True).indices[:, :CHOSEN]
    np.testing.assert_array_equal(ids, expected)


@pytest.mark.parametrize("is_half_filled", [False, True])
def test_examples_of_zeros_give_the_check_no_ties(is_half_filled):
    layer = Routed(lambda x: (torch.ones(1, CHOSEN), x.topk(CHOSEN).indices))
    x, scores = torch.zeros(60, 16), torch.zeros(60, EXPERTS)
    scores[: 30 * is_half_filled].normal_(generator=torch.Generator().manual_seed(0))
    module = from_torch(layer.requires_grad_(False), (x, scores))
    source = sample.attached(*module)
    found, ids = models.serve_on_cpu(*module)(**source.inputs)
    np.testing.assert_array_equal(ids, source.outputs[1])
    assert 0 < models.relative_error(found, source.outputs[0]) < 1e-5


class SortedByHand(torch.nn.Module):
    """It sorts its rows for PyTorch's grouped product, as transformers does by default."""

    def __init__(self, on_sorted_rows):
        super().__init__()
        self.on_sorted_rows = on_sorted_rows
        self.weight = torch.nn.Parameter(torch.randn(EXPERTS, 24, 16).bfloat16())
        self.bias = torch.nn.Parameter(torch.randn(EXPERTS, 24).bfloat16())

    def forward(self, x, scores):
        ids, order = scores.topk(CHOSEN).indices.flatten().sort(stable=True)
        ends = torch.histc(ids.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        products = torch._grouped_mm(x[order // CHOSEN], self.weight.mT, ends) + self.bias[ids]
        result = torch.empty_like(products)
        result[order] = self.on_sorted_rows(products)
        return result


@pytest.mark.parametrize(
    ("on_sorted_rows", "sorts"),
    [
        (lambda y: y[:, :1].sigmoid() * y, False),
        (lambda y: y + y[:1], True),
        (lambda y: y * torch.arange(y.shape[0])[:, None].bfloat16(), True),
        (lambda y: y.T.reshape(y.shape), True),
    ],
)
def test_a_models_own_sort_goes_only_if_each_row_is_treated_alone(on_sorted_rows, sorts):
    torch.manual_seed(0)
    layer = SortedByHand(on_sorted_rows).requires_grad_(False)
    x, scores = torch.randn(20, 16).bfloat16(), torch.randn(20, EXPERTS)
    module = from_torch(layer, (x, scores))
    (graph,) = models.compiled(*module, before="partition").graphs()
    assert any(node.op == "argsort" for node in graph.nodes()) == sorts
    (found,) = models.serve_on_cpu(*module)(
        x=x.float().numpy().astype("bfloat16"), scores=scores.numpy()
    )
    assert models.relative_error(found, layer(x, scores).float()) < 1e-2


@pytest.mark.parametrize(
    ("name", "rows"), [("plain", 1), ("scaled to one", CHOSEN), ("sigmoid", 20)]
)
def test_our_own_ops_expand_to_the_same_values(name, rows):
    layer, (mod, params) = routed(name, rows)
    program = models.compiled(mod, params, before="partition")
    (graph,) = program.graphs()
    assert {"top_k", "routing", "grouped_matmul"} <= {node.op for node in graph.nodes()}
    graph.apply(table.expansions())
    run = models.build_llvm(program.to_relax())
    assert_routes(lambda **inputs: run(params | inputs), layer, rows)
