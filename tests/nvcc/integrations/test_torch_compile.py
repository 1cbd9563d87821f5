"""The backend of torch.compile."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn

from tests.support import models
from tvm_cutlass_byoc import build_cache, call_stats
from tvm_cutlass_byoc.runtime.manifest import Manifest


@pytest.fixture(autouse=True)
def libraries(device, monkeypatch):
    """The folders of the builds that a test asks for, whether they are compiled or in the cache."""
    torch.compiler.reset()
    torch.manual_seed(0)
    seen, entry_for = set(), build_cache.cache.entry_for

    def noting(ingredients):
        folder = entry_for(ingredients)
        seen.update([folder] * (ingredients[0] == "model"))
        return folder

    monkeypatch.setattr(build_cache.cache, "entry_for", noting)
    return seen


def compiled(module, **settings):
    return torch.compile(module, backend="tvm_cutlass", **settings)


def mlp(device, *middle):
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), *middle, nn.Linear(32, 8)).to(device).eval()


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def assert_all_compiled(model, calls):
    stats = call_stats(model)
    assert (stats.compiled, stats.in_pytorch, stats.ops_in_pytorch) == (calls, {}, set())


@torch.no_grad()
@pytest.mark.parametrize(
    ("settings", "most"),
    [({}, 4), ({"dynamic": True, "options": {"shapes": {"input_ids": [(1, 64), (1, 300)]}}}, 2)],
)
def test_growing_sizes_need_few_builds(device, libraries, settings, most):
    model = models.tiny_model(layers=1, max_position_embeddings=512).to(device).half()
    fast = compiled(model, **settings)
    for shape in ((8, 12), (8, 20), (3, 20), (1, 9), (8, 200), (64, 30), (1, 300)):
        inputs = models.sample_inputs(model, *shape)
        inputs = {name: torch.from_numpy(x).to(device) for name, x in inputs.items()}
        assert_close(dict(fast(**inputs)), dict(model(**inputs)), 2e-2)
    assert_all_compiled(fast, 7)
    assert len(libraries) <= most


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "freezing"), [(torch.bfloat16, False), (torch.float16, True)])
def test_a_mixture_of_experts_is_one_build_with_no_sort_of_its_own(
    device, tmp_path, dtype, freezing
):
    model = models.tiny_model("mixtral", layers=1).to(device, dtype)
    inputs = {"input_ids": torch.randint(2, models.VOCABULARY, (3, 17), device=device)}
    fast = compiled(model, options={"freezing": freezing, "dump_dir": str(tmp_path)})
    found, expected = (each(**inputs, use_cache=False)[0].float() for each in (fast, model))
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 3e-2
    assert_all_compiled(fast, 1)
    (stage,) = tmp_path.rglob("*-route_experts.py")
    assert "cutlass.routing" in stage.read_text()
    assert "argsort" not in stage.read_text()


@torch.no_grad()
def test_a_size_past_the_range_builds_again_unless_the_range_was_given(device):
    for options, count in (({}, 2), ({"shapes": {"x": [(1, 600)]}}, 1)):
        torch.compiler.reset()
        layer = nn.Linear(16, 8).to(device)
        fast = compiled(lambda x, layer=layer: layer(x), dynamic=True, options=options)
        for rows in (3, 600, 5):
            assert_close(fast(x := torch.randn(rows, 16, device=device)), layer(x))
        assert call_stats(layer).builds == count


@torch.inference_mode()
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_encoder(device, libraries, norm_first):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=norm_first)
    model = models.perturb(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)).to(device)
    x = torch.randn(3, 10, 32, device=device)
    hidden = torch.arange(10, device=device) >= torch.tensor([[10], [4], [7]], device=device)
    fast = compiled(model, options={"freezing": norm_first})
    assert_close(*(run(x, src_key_padding_mask=hidden) for run in (fast, model)), 1e-3)
    assert_all_compiled(fast, 1)
    (folder,) = libraries  # The three slices of one matrix are one layer, even if borrowed.
    assert "n=96" in Manifest.read(folder).explanation


@torch.no_grad()
def test_every_write_to_a_weight_is_seen_with_no_new_library(device, libraries):
    model, other, x = mlp(device), mlp(device), torch.randn(4, 16, device=device)
    fast, weight = compiled(model), model[0].weight.detach()
    view = weight.numpy() if device == "cpu" else pytest.importorskip("cupy").from_dlpack(weight)
    changes = [
        lambda: None,
        lambda: view.__imul__(2),
        lambda: model[0].weight.data[3, 5].add_(1),
        lambda: setattr(model[2].bias, "data", torch.ones(8, device=device)),
        lambda: setattr(model[2], "weight", nn.Parameter(other[2].weight * 3)),
        lambda: model.load_state_dict(other.state_dict()),
    ]
    if device == "cuda":
        with torch.cuda.graph(update := torch.cuda.CUDAGraph()):
            weight.mul_(1.5)
        changes.append(update.replay)
    for change in changes:
        change()
        assert_close(fast(x), model(x))
    assert_all_compiled(fast, len(changes))
    assert len(libraries) == 1


@torch.no_grad()
def test_a_build_keeps_no_weight_alive(device):
    model = mlp(device)
    compiled(model)(torch.randn(4, 16, device=device))
    weight = weakref.ref(model[0].weight.untyped_storage())
    model[0].weight.data = model[0].weight.clone()
    gc.collect()
    assert weight() is None


@torch.no_grad()
def test_changed_statistics_need_no_build(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).to(device).eval()
    model, x = model.to(memory_format=torch.channels_last), torch.randn(2, 8, 6, 6, device=device)
    fast = compiled(model)
    for _ in range(4):
        model[1].running_var.uniform_(0.5, 2)
        assert_close(found := fast(x), expected := model(x), 5e-3)
        assert found.stride() == expected.stride()
    assert call_stats(fast).builds == 1


@torch.no_grad()
@pytest.mark.parametrize("switch", ["none", "option", "inductor"])
def test_equal_blocks_share_a_library_and_keep_their_own_weights(device, libraries, switch):
    class Block(nn.Linear):
        def forward(self, x):
            return x + super().forward(x).tanh()

    blocks = nn.Sequential(*(Block(16, 16) for _ in range(13))).to(device)
    expected = blocks(x := torch.randn(4, 16, device=device))
    for block in blocks:
        block.compile(
            backend="tvm_cutlass", options={"freezing": True} if switch == "option" else {}
        )
    with (
        torch._inductor.config.patch(freezing=switch == "inductor"),
        torch._dynamo.config.patch(recompile_limit=16),
    ):
        for _ in range(2):
            assert_close(blocks(x), expected)
        assert_all_compiled(blocks, 26)
        blocks[0].bias.add_(1)
        assert torch.allclose(blocks(x), expected, atol=1e-4) == (switch != "none")
    assert len(libraries) == 1


@torch.no_grad()
def test_a_buffer_that_the_graph_writes_is_not_frozen(device):
    class Running(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.total.add_(1)

    model, x = Running(8, 8).to(device), torch.randn(2, 8, device=device)
    model.register_buffer("total", torch.zeros(8, device=device))
    fast = compiled(model, options={"freezing": True})
    first, second = fast(x), fast(x)
    assert_close(second, first + 1)
    assert model.total.tolist() == [2] * 8


def test_a_call_that_needs_gradients_gets_them(device):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    with pytest.warns(UserWarning, match="needs gradients"):
        compiled(model)(x).sum().backward()
    assert model[0].weight.grad.any()
    assert (call_stats(model).compiled, call_stats(model).in_pytorch.total()) == (0, 1)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real


class Routed(nn.Module):
    """An expert that takes the rows that choose it, as in a mixture."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(32, 32)

    def forward(self, x):
        (rows,) = torch.where(x[:, 0] > x[:, 1])
        return x.index_add(0, rows, self.expert(x[rows]))


@torch.no_grad()
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize(("middle", "op"), [(Spectrum, "_fft_r2c"), (Routed, "nonzero")])
def test_an_op_that_does_not_import_costs_only_itself(device, middle, op):
    model = mlp(device, middle())
    fast = compiled(model, fullgraph=True)
    with pytest.warns(UserWarning, match=f"PyTorch runs .*{op}") as caught:
        for _ in range(3):
            assert_close(fast(x := torch.randn(24, 16, device=device)), model(x))
    assert sum("PyTorch runs" in str(each.message) for each in caught) == 1
    stats = call_stats(fast)
    assert (stats.compiled, stats.builds, stats.in_pytorch) == (6, 2, {})
    assert op in stats.ops_in_pytorch


@torch.no_grad()
def test_an_argument_that_a_converter_refuses_costs_only_its_op(device):
    def body(x, w):
        return (x @ w).as_strided((4, 4), (1, 2), 3).cumsum(0, dtype=torch.complex64).real @ w[:4]

    x, w = torch.randn(2, 8, 8, device=device)
    with pytest.warns(UserWarning, match="PyTorch runs"):
        assert_close(compiled(body)(x, w), body(x, w))
    assert call_stats(body).compiled == 2


def test_asserts_and_the_mode_of_gradients_are_kept(device):
    def body(x, w):
        assert (x > 0).all()
        torch.set_grad_enabled(False)
        return x @ w

    x, fast = torch.ones(4, 8, device=device), compiled(body)
    with torch.enable_grad():
        assert_close(fast(x, x.T), x @ x.T)
        assert not torch.is_grad_enabled()
    assert call_stats(body).compiled == 1
    if device == "cpu":  # On a GPU, a failed assert ends the process's use of CUDA.
        with torch.enable_grad(), pytest.raises(RuntimeError, match="assert"):
            fast(-x, x.T)


@torch.no_grad()
def test_a_view_from_before_a_graph_break_still_aliases(device):
    layer = nn.Linear(8, 8).to(device)

    def body(x):
        y = layer(x)
        a = y[:, :4]
        torch._dynamo.graph_break()
        a.zero_()
        return y

    assert_close(compiled(body)(x := torch.randn(4, 8, device=device)), body(x))
    assert_all_compiled(layer, 1)


STEPS = (
    "{new} = layer({a})",
    "{new} = {a} @ {b}",
    "{new} = {a}.T",
    "{new} = {a}.view(-1).view(8, 8) if {a}.is_contiguous() else {a}.T",
    "{new} = {a}[:1].expand(8, 8) + 0",
    "{new} = torch.cat({a}.tanh().split(4)[::-1])",
    "{new} = {a} + torch.rand(8, 8, device=x0.device)",
    "{a}[2:5].mul_(0.5)",
    "{a}[:, 0] = {b}[3].clone()",
    "{a}.relu_()",
    "layer.bias.add_(0.25)",
    "torch._dynamo.graph_break()",
)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:PyTorch runs")
@pytest.mark.parametrize("seed", range(6))
def test_random_programs_with_views_writes_and_breaks_equal_eager(device, seed):
    draw, names, lines = random.Random(seed), ["x0", "x1"], []
    for step in [STEPS[0], *draw.choices(STEPS, k=9)]:
        lines.append(step.format(new=f"x{len(names)}", a=draw.choice(names), b=draw.choice(names)))
        names += [f"x{len(names)}"] * step.startswith("{new}")
    source = "\n    ".join(["def body(layer, x0, x1):", *lines, f"return {', '.join(names)}"])
    exec(source, scope := {"torch": torch})
    layers = [nn.Linear(8, 8).to(device)]
    layers.append(copy.deepcopy(layers[0]))
    runs = compiled(scope["body"]), scope["body"]
    for call in range(3):
        results = []
        for run, layer in zip(runs, layers, strict=True):
            torch.manual_seed(call)
            layer.weight.data.mul_(0.9)
            values = run(layer, *(torch.randn(8, 8, device=device) for _ in range(2)))
            for number, value in enumerate(values):  # Each write must reach every alias.
                value[0].add_(number)
            results.append((values, layer.bias, torch.rand(1, device=device)))
        assert_close(*results)
    assert call_stats(layers[0]).compiled or call_stats(scope["body"]).compiled


@torch.no_grad()
def test_numbers_sizes_and_strides_are_kept(device):
    def body(x, w, scale, count):
        return (
            (x @ w * scale).T,
            x.shape[0] * 2,
            (x @ w)[:1] + torch.arange(count, device=device)[:, None],
        )

    fast, w = compiled(body, dynamic=True), torch.randn(16, 8, device=device)
    for rows, scale, count in ((4, 0.5, 3), (6, 0.5, 9), (6, 3.0, 5)):
        x = torch.randn(rows, 16, device=device)
        assert_close(found := fast(x, w, scale, count), expected := body(x, w, scale, count))
        assert found[0].stride() == expected[0].stride()
    assert (call_stats(body).compiled, call_stats(body).in_pytorch) == (3, {})


@torch.no_grad()
def test_an_unbacked_batch_may_be_one(device):
    fast = compiled(model := mlp(device))
    for rows in (1, 7):
        torch._dynamo.decorators.mark_unbacked(x := torch.randn(rows, 16, device=device), 0)
        assert_close(fast(x), model(x))
    assert_all_compiled(fast, 2)


@torch.no_grad()
def test_tf32_and_autocast_compile(device, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    fast, x = compiled(model := mlp(device)), torch.randn(4, 16, device=device)
    assert_close(fast(x), model(x), 2e-3)
    with torch.autocast(device, torch.bfloat16):
        assert_close(fast(x), model(x), 2e-2)
    assert_all_compiled(fast, 2)


@torch.no_grad()
def test_fp8_needs_freezing_and_leaves_a_larger_input_to_pytorch(device):
    model = mlp(device, nn.Linear(32, 32), nn.ReLU()).half()
    x = torch.randn(64, 16, device=device).half()
    with pytest.raises(Exception, match="freezing"):
        compiled(model, options={"quantize": "float8"})(x)
    fast = compiled(model, options={"quantize": "float8", "freezing": True})
    assert 3e-3 < models.relative_error(fast(x).cpu(), model(x).cpu()) < 0.15
    with pytest.warns(UserWarning, match="overflowed"):
        assert torch.equal(fast(x * 2000), model(x * 2000))
