"""An optimized model follows whatever its `forward` could see, and invents nothing."""

import copy
import io

import pytest
import torch
import transformers

from tests.support import models
from tvm_cutlass_byoc import call_stats, optimize

pytestmark = pytest.mark.filterwarnings("error:PyTorch runs")
SMALL = {"batch": 2, "seq": 8}  # Narrow ranges are quick to plan.


@pytest.fixture
def pair(device):
    """A plain model and its optimized copy, which has been called."""
    plain = models.tiny_model(layers=1).to(device).requires_grad_(False)
    assert_alike(plain, fast := optimize(plain, **SMALL))
    return plain, fast


def assert_alike(plain, fast, **keywords):
    ids = torch.tensor([[5, 7, 9, 11, 2, 2]], device=plain.device)
    found, expected = fast(ids, **keywords), plain(ids, **keywords)
    torch.testing.assert_close(dict(found), dict(expected), atol=2e-2, rtol=2e-2)


def scale_by_a_view(model):
    model.pooler.dense.weight.detach()[:16].view(-1).data.mul_(-2)


def set_a_setting(model):
    model.config.output_hidden_states = True


CHANGES = [
    scale_by_a_view,
    set_a_setting,
    lambda model: torch.nn.init.constant_(model.pooler.dense.bias, 0.5),
    lambda model: torch._foreach_mul_([model.pooler.dense.bias], 9),
    lambda model: torch.neg(model.pooler.dense.bias + 1, out=model.pooler.dense.bias),
    lambda model: model.load_state_dict({k: -x for k, x in model.state_dict().items()}),
    lambda model: setattr(model.pooler.dense.bias, "data", model.pooler.dense.bias + 1),
    lambda model: setattr(model.pooler, "activation", torch.nn.ReLU().eval()),
    lambda model: setattr(model.embeddings.LayerNorm, "eps", 0.5),
]


def test_each_change_is_followed_and_stays_compiled(pair):
    for number, change in enumerate(CHANGES):
        for model in pair:
            change(model)
        assert_alike(*pair)
        assert call_stats(pair[1]).builds == number + 2


def test_reading_saving_and_moving_nowhere_are_no_change(pair):
    plain, fast = pair
    fast.to(fast.device).eval()
    assert float(fast.pooler.dense.weight.norm()) == float(plain.pooler.dense.weight.norm())
    plain.pooler.dense.bias.add_(1)  # The copy owns its weights.
    plain.pooler.dense.bias.sub_(1)
    assert_alike(plain, fast)
    assert call_stats(fast).builds == 1
    torch.save(fast.state_dict(), file := io.BytesIO())
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_alike(plain, copy.deepcopy(fast))


def test_a_write_by_another_library_is_seen(pair, device):
    weights = [model.pooler.dense.weight.detach() for model in pair]
    lend = torch.Tensor.numpy if device == "cpu" else pytest.importorskip("cupy").from_dlpack
    views = list(map(lend, weights))
    with pytest.warns(UserWarning, match="may write to its weights"):
        for _ in range(2):
            assert_alike(*pair)
            for view in views:
                view *= 2


def test_hooks_run_whenever_they_were_added(pair):
    plain, fast = pair
    seen = []
    hooks = [each.embeddings.register_forward_hook(lambda *x: x[2] / 2) for each in pair]
    with pytest.warns(UserWarning, match="has a hook"):
        assert_alike(plain, fast)
    assert call_stats(fast).compiled == 2  # The encoder has none.
    for hook in hooks:
        hook.remove()
    assert_alike(plain, fast)
    assert call_stats(fast).compiled == 3
    plain.encoder.layer[0].register_forward_hook(lambda *_: seen.append("inner"))
    plain.register_forward_hook(lambda *_: seen.append("outer"))
    with pytest.warns(UserWarning, match="has a hook"):
        assert_alike(plain, optimize(plain, **SMALL), output_hidden_states=True)
    assert seen == ["inner", "outer"] * 2


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.active, self.scaling = base, ["a"], {"a": 1.0}

    def forward(self, x):
        return self.base(x) + sum(self.scaling[name] * x for name in self.active)


def test_an_adapters_switch_is_followed(pair):
    for change in (
        lambda model: setattr(model.pooler, "dense", Adapter(model.pooler.dense).eval()),
        lambda model: model.pooler.dense.scaling.update(a=-1.0),
        lambda model: model.pooler.dense.active.clear(),
    ):
        for model in pair:
            change(model)
        assert_alike(*pair)


def test_no_mask_is_invented(device):
    config = transformers.XLMConfig(vocab_size=30, emb_dim=32, n_layers=1, n_heads=2, pad_index=2)
    plain = models.perturb(transformers.XLMModel(config)).to(device).eval().requires_grad_(False)
    assert_alike(plain, fast := optimize(plain, **SMALL))
    assert call_stats(fast).compiled == 1


def test_a_later_overflow_moves_the_model_to_bfloat16(device):
    plain = models.tiny_model(layers=1).to(device).requires_grad_(False)
    fast, states = optimize(plain, **SMALL), torch.randn(2, 6, 32, device=device)
    fast(inputs_embeds=states)
    with pytest.warns(UserWarning, match="now computes in bfloat16"):
        found = fast(inputs_embeds=states * 1e6)[0]
    assert models.relative_error(found.cpu(), plain(inputs_embeds=states * 1e6)[0].cpu()) < 3e-2
