"""The backend of torch.compile."""

import warnings

import pytest
import torch
from torch import nn

from tests.support import models
from tvm_cutlass_byoc.integrations import graphs
from tvm_cutlass_byoc.runtime.model import Model

pytestmark = pytest.mark.filterwarnings("error:tvm_cutlass cannot")


@pytest.fixture(autouse=True)
def calls(device, monkeypatch):
    """Those of compiled models."""
    torch.compiler.reset()
    torch.manual_seed(0)
    seen, run = [], Model.__call__
    monkeypatch.setattr(Model, "__call__", lambda *args: seen.append(args[0]) or run(*args))
    return seen


def compiled(module, **settings):
    return torch.compile(module, backend="tvm_cutlass", **settings)


def mlp(device, *middle):
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), *middle, nn.Linear(32, 8)).to(device).eval()


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@torch.no_grad()
def test_bert_takes_new_shapes_with_one_dynamic_build(device, calls):
    model = models.tiny_model(layers=1).to(device)
    fast = compiled(model, dynamic=True)
    for shape in ((2, 9), (5, 20), (3, 31)):
        inputs = models.sample_inputs(model, *shape)
        inputs = {name: torch.from_numpy(x).to(device) for name, x in inputs.items()}
        assert_close(dict(fast(**inputs)), dict(model(**inputs)))
    assert (len(calls), len(set(calls))) == (3, 1)


@torch.inference_mode()
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_encoder(device, calls, norm_first):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=norm_first)
    model = models.perturb(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)).to(device)
    x = torch.randn(3, 10, 32, device=device)
    hidden = torch.arange(10, device=device) >= torch.tensor([[10], [4], [7]], device=device)
    found, expected = (run(x, src_key_padding_mask=hidden) for run in (compiled(model), model))
    assert_close(found, expected, 1e-3)
    assert len(calls) == 1


@torch.no_grad()
def test_a_size_past_the_builds_range_builds_again(device, calls):
    model = mlp(device)
    fast = compiled(model, dynamic=True)
    for rows in (3, 100, 5, 1):
        assert_close(fast(x := torch.randn(rows, 16, device=device)), model(x))
    assert [len(set(calls[: n + 1])) for n in range(4)] == [1, 2, 2, 3]


@torch.no_grad()
def test_every_way_to_change_a_weight_is_followed(device, monkeypatch):
    model, other, x = mlp(device), mlp(device), torch.randn(4, 16, device=device)
    fast = compiled(model)
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[0].weight.data[3, 5].add_(1),
        lambda: setattr(model[2].bias, "data", torch.ones(8, device=device)),
        lambda: setattr(model[2], "weight", nn.Parameter(other[2].weight * 3)),
        lambda: model.load_state_dict(other.state_dict()),
    ]
    for change in changes:
        change()
        assert_close(fast(x), model(x))
        assert_close(compiled(other)(x), other(x))
    monkeypatch.setattr(graphs, "cached_model", None)  # To look at a weight is no change.
    model[0].weight.data_ptr()
    assert_close(fast(x), model(x))


def test_a_call_that_needs_gradients_gets_them(device, calls):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    with pytest.warns(UserWarning, match="needs gradients"):
        compiled(model)(x).sum().backward()
    assert model[0].weight.grad.any()
    assert not calls


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real


@torch.no_grad()
def test_pytorch_runs_an_op_that_does_not_import_and_the_rest_compiles(device, calls):
    model, x = mlp(device, Spectrum()), torch.randn(4, 16, device=device)
    fast = compiled(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_close(fast(x), model(x))
    (message,) = (str(each.message) for each in caught if "tvm_cutlass" in str(each.message))
    assert "fft" in message
    assert (len(calls), len(set(calls))) == (4, 2)


@torch.no_grad()
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x, w: x.add_(1) @ w, "changes one of its arguments"),
        (lambda x, w: (x @ w, x[0]), "returns a view"),
        (lambda x, w: torch.dropout(x @ w, 0.5, True) * 0, "PyTorch runs dropout"),
    ],
)
def test_what_is_more_than_a_function_is_left_to_pytorch(device, body, reason):
    x, w = torch.randn(2, 8, 8, device=device)
    ours, theirs = x.clone(), x.clone()
    with pytest.warns(UserWarning, match=reason):
        assert_close(compiled(body)(ours, w.clone()), body(theirs, w))
    assert torch.equal(ours, theirs)


@torch.no_grad()
def test_numbers_sizes_and_strides_are_kept(device, calls):
    def body(x, w, scale):
        return (x @ w * scale).T, x.shape[0] * 2

    fast, w = compiled(body, dynamic=True), torch.randn(16, 8, device=device)
    for rows, scale in ((4, 0.5), (6, 0.5), (6, 3.0)):
        found, expected = (
            run(x, w, scale) for x in [torch.randn(rows, 16, device=device)] for run in (fast, body)
        )
        assert_close(found, expected)
        assert found[0].stride() == expected[0].stride()
    assert len(calls) == 3
