"""Transposed, upsampled and 3-D convolutions, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from tvm.relax import const, op

from tests.support import models
from tvm_cutlass_byoc.frontend import from_torch
from zoo.programs import assert_close, program, random_array


def padded(x, before, after):
    return F.pad(x, [n for pair in reversed([*zip(before, after, strict=True)]) for n in pair])


def random_layer(random, rank):
    """Shapes and settings of a convolution whose image may be smaller than its window."""
    groups, inputs, outputs = (int(random.choice(x)) for x in ((1, 1, 1, 2), (1, 3, 8), (1, 5, 16)))
    window, stride, sides, before, after = (
        random.integers(low, high, rank).tolist()
        for low, high in ((1, 5), (1, 4), (1, 6), (0, 3), (0, 3))
    )
    dilation = random.choice((1, 1, 2), rank).tolist()
    image = (int(random.integers(1, 3)), groups * inputs, *sides)
    return image, (groups * outputs, inputs, *window), stride, before, after, dilation, groups


def transposed(random, rank):
    image, (count, _, *window), stride, before, after, dilation, groups = random_layer(random, rank)
    extra = [int(random.integers(each)) for each in stride]

    def body(x, w):
        call = getattr(op.nn, f"conv{rank}d_transpose")
        return call(x, w, stride, before + after, extra, dilation, groups)

    def exact(x, w):
        y = getattr(F, f"conv_transpose{rank}d")(x, w, None, stride, 0, extra, groups, dilation)
        return padded(y, [-n for n in before], [-n for n in after])

    return image, (image[1], count // groups, *window), body, exact


def upsampled(random, rank):
    image, filters, factors, before, after, dilation, groups = random_layer(random, rank)

    def body(x, w):
        for axis, factor in enumerate(factors, 2):
            x = op.take(x, const(np.arange(image[axis] * factor) // factor), axis)
        return getattr(op.nn, f"conv{rank}d")(x, w, 1, before + after, dilation, groups)

    def exact(x, w):
        for axis, factor in enumerate(factors, 2):
            x = x.repeat_interleave(factor, axis)
        return getattr(F, f"conv{rank}d")(padded(x, before, after), w, None, 1, 0, dilation, groups)

    return image, filters, body, exact


def volume(random, rank):
    image, filters, stride, before, after, dilation, groups = random_layer(random, rank)
    return (
        image,
        filters,
        lambda x, w: op.nn.conv3d(x, w, stride, before + after, dilation, groups),
        lambda x, w: F.conv3d(padded(x, before, after), w, None, stride, 0, dilation, groups),
    )


KINDS = [(transposed, 1), *[(transposed, 2), (upsampled, 2), (volume, 3)] * 2]
KINDS += [(transposed, 3), (upsampled, 3)]


@pytest.mark.parametrize("seed", range(2))
def test_random_layers(offload, seed):
    random, bodies, arrays, expected = np.random.default_rng(seed), [], [], []
    while len(bodies) < len(KINDS):
        kind, rank = KINDS[len(bodies)]
        image, filters, body, exact = kind(random, rank)
        x = random_array(random, image, "float16")
        w = random_array(random, filters, "float16", np.prod(filters[1:]) ** -0.5)
        try:
            y = exact(torch.from_numpy(x), torch.from_numpy(w)).numpy()
        except RuntimeError:  # The window does not fit.
            continue
        if y.size:
            bodies, arrays, expected = [*bodies, body], [*arrays, x, w], [*expected, y]

    def all_bodies(*tensors):
        return tuple(f(x, w) for f, x, w in zip(bodies, tensors[::2], tensors[1::2], strict=True))

    found = offload(program(all_bodies, *(x.shape for x in arrays)))(*arrays)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, "float16")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.plane = nn.Sequential(
            *(nn.Conv2d(3, 12, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(12, 8, 4, 2, 1), nn.ReLU()),
            *(nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, padding=1)),
        )
        self.volume = nn.Sequential(
            *(nn.Conv3d(2, 8, 3, (2, 1, 1), 1), nn.BatchNorm3d(8), nn.ReLU()),
            *(nn.MaxPool3d(3, 2, 1), nn.Conv3d(8, 8, (3, 1, 1), padding=(1, 0, 0))),
            *(nn.AvgPool3d(3, 1, 1), nn.ConvTranspose3d(8, 3, 2, 2)),
        )

    def forward(self, image, clip):
        return self.plane(image), self.volume(clip)


def layers():
    torch.manual_seed(0)
    return models.perturb(Layers()), (torch.randn(2, 3, 9, 6), torch.randn(2, 2, 5, 4, 7))


def test_dynamic_sizes_from_pytorch(serve):
    model, examples = layers()
    shapes = {"image": ((1, 3), 3, (3, 12), (3, 12)), "clip": ((1, 3), 2, (9, 16), 5, (5, 9))}
    examples = examples[0], torch.randn(2, 2, 11, 5, 7)
    run = serve(*from_torch(model, examples, shapes, "float16"))
    for image, clip in [((1, 3, 3, 4), (1, 2, 9, 5, 5)), ((3, 3, 12, 7), (3, 2, 16, 5, 8))]:
        inputs = {"image": torch.randn(image).half(), "clip": torch.randn(clip).half()}
        found = run(**{name: x.numpy() for name, x in inputs.items()})
        with torch.no_grad():
            for ours, theirs in zip(
                found, model(*(x.float() for x in inputs.values())), strict=True
            ):
                assert_close(np.asarray(ours, float), theirs.numpy(), "float16")


def test_no_product_meets_a_stretched_image():
    model, (image, _) = layers()
    module = from_torch(model.plane, (image,), dtype="float16")
    products = [(w.n.coefficient, w.k.coefficient) for w in models.workloads_in(*module) if w.flops]
    assert products == [(16, 2 * 4 * 16), (4 * 8, 2 * 2 * 16), (4 * 8, 2 * 2 * 8)]


def test_an_empty_batch(offload):
    def body(x, w, clip, cube):
        return op.nn.conv2d_transpose(x, w, 2, 1), op.nn.conv3d(clip, cube)

    shapes = (8, 5, 5), (8, 8, 4, 4), (8, 4, 4, 4), (8, 8, 3, 3, 3)
    symbolic = ("batch", *shapes[0]), shapes[1], ("batch", *shapes[2]), shapes[3]
    run = offload(program(body, *symbolic, bounds={"batch": (0, 2)}))
    found = run(*(np.ones([0 if n == "batch" else n for n in shape]) for shape in symbolic))
    assert [x.shape for x in found] == [(0, 8, 10, 10), (0, 8, 2, 2, 2)]
