"""Odd widths give the same values as ever, and reach the kernels as multiples of 8."""

import numpy as np
import torch
from torch import nn
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc.frontend import from_torch
from zoo.programs import assert_close, program, random_array, workloads_of


class Odd(nn.Module):
    """Widths pass through a gate, a division that zeros would break, a pool and a mean."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(32), nn.Linear(32, 43), nn.Linear(32, 43)
        self.down, self.ratio, self.head = nn.Linear(43, 21), nn.Linear(32, 43), nn.Linear(32, 61)
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 10, 5, 2, 1), nn.BatchNorm2d(10), nn.SiLU()),
            *(nn.Conv2d(10, 10, 3, padding=1, groups=10), nn.MaxPool2d(2), nn.Conv2d(10, 35, 3)),
        )
        self.excite = nn.Sequential(
            nn.Conv2d(35, 6, 1), nn.ReLU(), nn.Conv2d(6, 35, 1), nn.Sigmoid()
        )
        self.project = nn.Conv2d(35, 7, 1)

    def forward(self, x, image):
        x, y = self.norm(x), self.body(image)
        gated = nn.functional.silu(self.gate(x)) * self.up(x)
        size = self.ratio(x).abs() + self.ratio.bias.abs()
        excited = self.project(y * self.excite(y.mean((2, 3), keepdim=True)))
        return self.down(gated), gated, self.down(size / size), self.head(x).amax(1), excited


def odd_model():
    torch.manual_seed(0)
    model, inputs = models.perturb(Odd()), (torch.randn(2, 5, 32), torch.randn(2, 3, 20, 23))
    shapes = {"x": ((1, 4), (1, 9), 32), "image": ((1, 4), 3, 20, 23)}
    return model, from_torch(model, inputs, shapes, "float16")


def test_chains_of_odd_layers(serve):
    model, module = odd_model()
    products = [w for w in models.workloads_in(*module) if w.flops]
    assert all(w.k.coefficient % 8 == 0 for w in products)
    run = serve(*module)
    for batch, seq in ((1, 1), (3, 9)):
        x, image = torch.randn(batch, seq, 32).half(), torch.randn(batch, 3, 20, 23).half()
        with torch.no_grad():
            expected = model(x.float(), image.float())
        for ours, theirs in zip(run(x=x.numpy(), image=image.numpy()), expected, strict=True):
            assert_close(np.asarray(ours, float), theirs.numpy(), "float16")


def test_a_batch_norm_leaves_its_activations_in_16_bits():
    outputs = (w.outputs[0] for w in models.workloads_in(*odd_model()[1]))
    assert {view.dtype for view in outputs} == {"float16"}


def test_a_large_image_has_whole_steps_of_channels(serve):
    torch.manual_seed(0)
    layers = nn.Conv2d(40, 33, 3, padding=1), nn.ReLU(), nn.Conv2d(33, 8, (1, 3))
    model, image = nn.Sequential(*layers), torch.randn(2, 40, 33, 35).half()
    module = from_torch(model, (image.float(),), dtype="float16")
    assert [w.channels for w in models.workloads_in(*module) if w.flops] == [64, 64]
    (found,) = serve(*module)(input=image.numpy())
    assert_close(np.asarray(found, float), model(image.float()).detach().numpy(), "float16")


def test_a_gate_scales_the_weights_and_not_the_image(offload):
    def body(x, gate, w):
        return op.linear(x * op.clip(op.sigmoid(gate), 0, 1), w)

    shapes, random = [(12, 13, 24), (1, 1, 24)], np.random.default_rng(0)
    mod = program(body, *(("batch", *x) for x in shapes), (16, 24), bounds={"batch": (0, 3)})
    assert [w.label for w in workloads_of(mod) if w.flops] == ["batch_matmul"]
    x, gate = (random_array(random, (3, *shape), "float16") for shape in shapes)
    run, w = offload(mod), random_array(random, (16, 24), "float16")
    assert_close(run(x, gate, w), x / (1 + np.exp(-gate)) @ w.T, "float16")
    assert run(x[:0], gate[:0], w).shape == (0, 12, 13, 16)


def test_a_gate_that_may_pass_one_scales_the_image(offload):
    """The product of this gate and these weights would overflow."""
    shapes = (1, 256, 8), (1, 1, 8), (16, 8)
    x, gate, w = (
        np.full(*each, "float16") for each in zip(shapes, (2**-10, 512, 512), strict=True)
    )
    mod = program(lambda x, gate, w: op.linear(x * op.clip(gate, 0, 1000), w), *shapes)
    np.testing.assert_array_equal(offload(mod)(x, gate, w), np.full((1, 256, 16), 2048))


def test_dense_inputs_and_outputs_of_random_sizes(offload):
    random = np.random.default_rng(0)
    sizes = [(300, 257, 857), (130, 2730, 64), (1, 50, 8), (70, 1, 16)]
    sizes += [(m, n, 8 * k) for m, n, k in random.integers(1, (300, 300, 9), (4, 3)).tolist()]
    shapes = [shape for m, n, k in sizes for shape in ((m, k), (n, k), (n,))]
    arrays = [random_array(random, shape, "float16", shape[-1] ** -0.25) for shape in shapes]

    def body(*tensors):
        return tuple(op.linear(*each) for each in zip(*[iter(tensors)] * 3, strict=True))

    mod = program(body, *shapes)
    assert 864 in [w.k.coefficient for w in workloads_of(mod) if w.flops]
    for ours, x, w, b in zip(offload(mod)(*arrays), *[iter(arrays)] * 3, strict=True):
        assert_close(ours, x @ w.T + b, "float16")
