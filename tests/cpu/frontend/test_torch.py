"""`from_torch`: how a module is called, its dynamic sizes, and what is refused."""

import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import models
from tests.support.torch_ops import module_of
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.frontend import from_torch

X = torch.arange(24.0).reshape(2, 3, 4)
RANGES = {"x": [(1, 4), (1, 48), 4]}


def signature(mod):
    main = mod["main"]
    inputs = [var.name for var in main.params[: main.attrs["num_input"]]]
    return inputs, list(main.attrs["output_names"])


def test_a_transformer_encoder_is_offloaded_and_right_at_other_sizes():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = models.perturb(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)).train()
    example = {"src": torch.randn(1, 5, 32), "src_key_padding_mask": torch.zeros(1, 5).bool()}
    shapes = {"src": [(1, 4), (1, 16), None], "src_key_padding_mask": [(1, 4), (1, 16)]}
    mod, params = from_torch(model, example, shapes, "float16")
    assert model.training
    assert list(params) == [name for name, _ in model.named_parameters()]
    assert any(name.startswith("attention") for name in models.kernels_of(mod, params))
    x, padding = torch.randn(3, 9, 32), torch.arange(9) > torch.tensor([[8], [3], [0]])
    (found,) = models.serve_on_cpu(mod, params)(src=x.numpy(), src_key_padding_mask=padding.numpy())
    expected = model.eval()(x, src_key_padding_mask=padding).detach()
    assert models.relative_error(found, expected) < 3e-3


@pytest.mark.parametrize(
    ("function", "example", "names"),
    [
        (lambda x: x + 1, X, (["x"], ["output_0"])),
        (lambda x, k, y: (x * k, None, y), (X, 2, X), (["x", "y"], ["output_0", "output_2"])),
        (lambda *xs: {"a": xs[0], "b": xs[1:]}, (X, X), (["xs_0", "xs_1"], ["a", "b_0"])),
        (
            lambda x=None, **kw: namedtuple("R", "y")(kw["z"]["k"]),
            {"z": {"k": X}},
            (["z_k"], ["y"]),
        ),
    ],
)
def test_inputs_and_outputs_are_named_as_in_the_module(function, example, names):
    assert signature(from_torch(module_of(function), example)[0]) == names


def test_weights_keep_their_names_and_types_and_are_copies():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4).bfloat16())

        def forward(self, x):
            return x * self.gain.float() * self.gain

    model = Model()
    params = from_torch(model, X)[1]
    assert {name: array.dtype.name for name, array in params.items()} == {"gain": "bfloat16"}
    params["gain"][...] = 0
    assert model.gain.all()


def test_sizes_are_tied_only_where_the_examples_or_the_module_tie_them():
    example = {"x": X, "y": X[:, :2], "z": torch.ones(3, 3)}
    shapes = {"x": [(2, 4), (2, 9), 4], "y": [(2, 4), (2, 9), 4], "z": [(2, 8), (3, 9)]}
    mod, _ = from_torch(module_of(lambda x, y, z: (z @ z @ x) @ y.mT), example, shapes)
    bounds = (mod["main"].attrs[f"tir_var_{side}_bound"] for side in ("lower", "upper"))
    assert list(map(dict, bounds)) == [
        {"x_dim0": 2, "x_dim1": 3, "y_dim1": 2},
        {"x_dim0": 4, "x_dim1": 8, "y_dim1": 9},
    ]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * 2 if x.shape[1] > 40 else x, "where x_dim1 is 41"),
        (lambda x: x * 2 if x.shape[0] * x.shape[1] == 141 else x, "x_dim0 is 3 and x_dim1 is 47"),
        (lambda x: x * 2 if x.shape[1] % 2 == 0 else x, "where x_dim1 is 2"),
        (lambda x: x * 2 if x.shape[0] == 1 else x, "where x_dim0 is 1"),
        (lambda x: x * 2 if x.shape[1] // 2 == 1 else x, "x_dim1"),
        (lambda x: x.squeeze().softmax(0), "where x_dim0 is 1"),
        (lambda x: sum(x.unbind(1)), "fixes x_dim1 at 3"),
    ],
)
def test_a_range_over_which_the_code_differs_is_refused(function, cause):
    with pytest.raises(CutlassError, match=cause):
        from_torch(module_of(function), X, RANGES)


def test_a_branch_that_no_size_in_range_takes_is_no_obstacle():
    model = module_of(lambda x: x * 2 if (x.shape[1] ** 2) % 4 == 3 else x[:, 1:].contiguous())
    run = models.serve_on_cpu(*from_torch(model, X, {"x": [2, (2, 48), 4]}))
    np.testing.assert_array_equal(run(x=X[:, :2].numpy())[0], X[:, 1:2])


def test_static_sizes_are_advised_where_they_help():
    model = module_of(lambda x: x * math.ceil(x.shape[1] / 2))
    with pytest.raises(CutlassError, match="imports with static sizes"):
        from_torch(model, X, {"x": [(2, 4), (2, 48), 4]})


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("model", "example", "cause"),
    [
        (torch.relu, X, "Pass a torch.nn.Module"),
        (nn.ReLU(), (X, X), "do not suit ReLU.forward"),
        (nn.ReLU(), X.numpy(), "as torch tensors"),
        (nn.Linear(5, 5), X, "cannot trace Linear"),
        (nn.Linear(4, 4, device="meta"), X, "meta device"),
        (Counter(), X, "Each call changes calls"),
        (module_of(lambda x: None), X, "returns no tensor"),
        (module_of(lambda x: x if x.sum() > 0 else -x), X, "data-dependent"),
        (module_of(lambda x: x.nonzero() + torch.rand(3)), X, "ops: nonzero.default, rand.default"),
        (module_of(lambda x: nn.functional.dropout(x)), X, "random even in eval mode"),
        (module_of(lambda x: x[:, [3]]), X, "outside an axis of size 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_imported_is_named(model, example, cause):
    with pytest.raises(CutlassError, match=cause):
        from_torch(model, example)
