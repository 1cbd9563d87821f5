"""Small uses of PyTorch's ops, in groups that each become one module.

Each takes `x` of [batch, 4, length] and `n`, integers from -3 to 3 of the same shape. `EDGES`
takes the awkward numbers instead. Any case may be called with batch 2 or 3 and length 6 to 9.
"""

import math

import numpy as np
import torch
from torch.nn import functional as F

from tvm_cutlass_byoc.frontend import from_torch

_RANDOM = torch.Generator().manual_seed(0)
_WEIGHTS = torch.randn(512, generator=_RANDOM).bfloat16()  # Exact in every float type.


def module_of(function):
    return type("Model", (torch.nn.Module,), {"forward": staticmethod(function)})()


def weight(like, *shape):
    return _WEIGHTS[: math.prod(shape)].reshape(shape).to(like.dtype)


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def folded(x, **windows):
    """Each tap has a factor of its own, so one that lands in another's place shows."""
    patches = F.unfold(x, **windows)
    return F.fold(patches * weight(x, 64, 1)[: patches.shape[-2]], x.shape[-2:], **windows)


ARITHMETIC = {
    "scalars": lambda x, n: (x / 1e5 * 1e5, x * 0.1 + 0.1, 0.3 / x, x**3, 1.7**x),
    "scalar_tensor": lambda x, n: x * torch.tensor(1e-5) / torch.tensor(1e-5),
    "alpha": lambda x, n: (torch.add(x, n, alpha=3), torch.rsub(x, 2, alpha=0.3)),
    "sizes": lambda x, n: (x / x.shape[2], n * x.shape[0], x * x.shape[2] ** -0.5, n < x.shape[0]),
    "integer_power": lambda x, n: (n**2, n**5, n**0, 2 ** n.abs(), n ** n.flip(0), n**2.0),
    "booleans": lambda x, n: (
        (x > 0) + (n > 0),
        (x > 0) * (n > 0),
        (x > 0) ^ ~(n > 0),
        (x > 0) + 1,
    ),
    "boolean_order": lambda x, n: (
        (x > 0) > (n > 0),
        (x > 0) != (n > 0),
        torch.maximum(x > 0, n > 0),
        (n > 0).sum(1),
    ),
    "division": lambda x, n: (n // 2, n % -3, n.fmod(2), n / 2, n.div(-2, rounding_mode="trunc")),
    "float_division": lambda x, n: (x // 0.5, x * 1e3 % 0.75, x.fmod(-0.75)),
    "comparison": lambda x, n: (n > 0.5, x <= n, n == 1.0, torch.logical_xor(x, n)),
    "bits": lambda x, n: (n & 6, n | 1, ~n, n << 2, n >> 1),
    "rounding": lambda x, n: ((n / 2).round(), x.floor(), x.ceil(), x.trunc(), x.frac(), x.long()),
    "clamp": lambda x, n: (x.clamp(2, 1), n.clamp(2, 1), n.clamp(max=0.5), x.clamp(min=x.flip(0))),
    "choice": lambda x, n: (torch.where(n > 0, x, 2), x.masked_fill(n < 0, -math.inf), n.relu()),
    "trigonometry": lambda x, n: (x.sin(), n.cos(), x.atan(), x.atan2(x.flip(0)), x.sinh()),
    "inverses": lambda x, n: ((x / 8).asin(), (x / 8).acos(), x.asinh(), (x / 8).atanh()),
    "logarithms": lambda x, n: (x.abs().log2(), x.abs().log10(), x.exp2(), x.logaddexp(x * 30)),
    "activations": lambda x, n: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.glu(x, 1)),
    "exponential_units": lambda x, n: (F.celu(x, 0.5), F.elu(x, 0.3), F.selu(x), F.logsigmoid(x)),
    "soft": lambda x, n: (F.softplus(x * 9), F.softplus(x, 2, 1), F.mish(x * 9), F.softsign(x)),
    "hard": lambda x, n: (F.hardswish(x), F.hardsigmoid(x), F.relu6(x * 4), F.softshrink(x)),
    "leaky": lambda x, n: (F.leaky_relu(x, 0.1), F.prelu(x, weight(x, 4)), F.threshold(x, 0.5, 2)),
    "others": lambda x, n: (x.cosh(), x.erf(), x.tanh(), (x / 8).tan(), x.square(), x.sgn()),
    "roots": lambda x, n: (x.abs().sqrt(), (x.abs() + 2).acosh(), x.clamp_max(1), F.hardtanh(x)),
    "blends": lambda x, n: (x.lerp(x.flip(0), 0.3), x.addcmul(x, x, value=0.1)),
}

REDUCTIONS = {
    "sums": lambda x, n: (x.sum(), x.mean((0, 2), True), n.sum(-1), x.prod(1), (x * 9e3).mean()),
    "extremes": lambda x, n: (x.amax((1, 2)), n.min(), *x.max(2), *n.min(1, True), n.argmax()),
    "lowest": lambda x, n: ((n > 9).byte().argmax(2), (n > 9).byte().amax(1)),
    "tests": lambda x, n: ((n > 2).any(), n.any(1), n.all(-1, True), x.isinf().any()),
    "variance": lambda x, n: (x.var(2), (x * 300).std((1, 2), False), *torch.var_mean(x, 1)),
    "norms": lambda x, n: ((x * 300).norm(dim=2), x.norm(1), F.normalize(x * 300, dim=1)),
    "logsumexp": lambda x, n: ((x * 30).logsumexp(2), x.log_softmax(1), (x * 30).softmax(0)),
    "scans": lambda x, n: (x.cumsum(2), n.cumsum(2), (n > 0).cumsum(1), x.cumprod(1)),
    "sorts": lambda x, n: (*n.sort(stable=True), x.sort(1, True)[0], x.topk(3)[0]),
}

LAYOUT = {
    "slices": lambda x, n: (x[:, 1:, -3:], x[..., 1:-1], x[..., ::2], x[-1], x[:, -100:100, -1]),
    "views": lambda x, n: (x.flatten(1), x.mT, x[:, :1].squeeze(1), x.unflatten(1, (2, -1))),
    "moves": lambda x, n: (x.movedim(0, 2), x.flip(0, 2), x.roll((1, -2), (1, 2)), x.roll(3)),
    "copies": lambda x, n: (x.repeat(2, x.shape[0], 1, 2), x.repeat_interleave(2, 1), x.tile(2)),
    "joins": lambda x, n: (torch.cat([x, n], 2), torch.stack([x, x * 2], -1), *x.chunk(3, 1)),
    "splits": lambda x, n: (*x.split([1, 3], 1), *x.split(3, 1), *x.unbind(1), x.narrow(2, 1, 4)),
    "pads": lambda x, n: (F.pad(x, (2, -1, 0, 1), value=3), F.pad(x, (2, 1), mode="reflect")),
    "edge_pads": lambda x, n: (F.pad(x, (1, 2), mode="replicate"), F.pad(x, (-1, 2), "circular")),
    "triangles": lambda x, n: (x.tril(1), n.triu(-1), x[..., :4].diagonal(1, 1, 2)),
    "fills": lambda x, n: (
        x.new_ones(x.shape[2]),
        torch.full_like(n, 7),
        torch.eye(3) + n[0, 0, 0],
    ),
    "ranges": lambda x, n: (torch.arange(x.shape[2], 0, -2), torch.arange(x.shape[2], 0, -1.0) * x),
    "slice_assignment": lambda x, n: (written(x, (..., slice(1, 3)), 5), written(x, -1, x[0])),
    "strided_assignment": lambda x, n: written(x, (slice(None), slice(1, None, 2)), x[:, :2]),
}

INDEXING = {
    "negative_list": lambda x, n: (x[:, [0, -1]], x[..., [-1, 0]], x[..., [-2, -1]], x[[-1], [-2]]),
    "negative_tensor": lambda x, n: (x[:, n[0, 0]], x[..., n], x[:, n[0], n[1]], x.take(n)),
    "apart": lambda x, n: x[n[0].sign(), :, n[1]],
    "fixed_mask": lambda x, n: x[:, torch.arange(4) != 1],
    "embedding": lambda x, n: (F.embedding(n + 3, weight(x, 7, 8)), F.one_hot(n + 3, 7)),
    "select": lambda x, n: x.index_select(1, n[0, 0].abs()),
    "gather": lambda x, n: (x.gather(1, n.abs()), x.gather(2, n.abs()[:1, :2].expand(2, -1, -1))),
    "shared_gather": lambda x, n: x.gather(2, n.abs()[:1].expand_as(x)),
    "scatter": lambda x, n: (x.scatter(1, n.abs()[:, :1], x * 2), x.scatter(2, n.abs()[:1], 5)),
    "scatter_add": lambda x, n: (n.scatter_add(2, n.abs(), n), n.index_add(1, n[0, :, 0].abs(), n)),
    "scatter_max": lambda x, n: x.scatter_reduce(1, n.abs(), x, "amax", include_self=False),
    "put": lambda x, n: (written(x, (slice(None), [-1, 1]), x[:, :2]), written(x, n > 0, 2)),
    "put_apart": lambda x, n: written(x, ([0, -1], slice(None), [-2, 3]), x[:2, :, 0]),
    "accumulate": lambda x, n: n.index_put((n[0].sign(), n[1]), n[0, 0, 0], accumulate=True),
}


def _attend(x, mask=None, **options):
    return F.scaled_dot_product_attention(x, x.flip(-2), x * 2, mask, **options)


LAYERS = {
    "linear": lambda x, n: (F.linear(x.mT, weight(x, 8, 4), weight(x, 8)), x.mT @ weight(x, 4)),
    "scaled_product": lambda x, n: torch.baddbmm(
        x[..., :1], x * 200, x.mT * 200, alpha=1e-4, beta=3
    ),
    "products": lambda x, n: (x[0].mv(x[1, 0]), x[0, 0].dot(x[1, 0]), x[0].mm(x[1].T), x.bmm(x.mT)),
    "bilinear": lambda x, n: F.bilinear(x[..., 0], x[..., 1], weight(x, 2, 4, 4)),
    "einsum": lambda x, n: (torch.einsum("bcs,bds->cd", x, x), torch.einsum("bcs->sb", x)),
    "general_einsum": lambda x, n: (
        torch.einsum("...cs,...ds,bc->b...d", x, x[:1], weight(x, 2, 4)),
        torch.einsum("bcc,ac", x[..., :4], weight(x, 1, 4)),
        torch.einsum("bcs,bcs->sb", x, x[:, :1]),
    ),
    "attention": lambda x, n: (_attend(x.mT), _attend(x.mT[:, None], is_causal=True, scale=0.3)),
    "masked_attention": lambda x, n: _attend(x.mT[:, None], (n[:, :1, None] > 1)),
    "grouped_attention": lambda x, n: F.scaled_dot_product_attention(
        torch.stack([x.mT] * 4, 1), *[torch.stack([x.mT, -x.mT], 1)] * 2, enable_gqa=True
    ),
    "layer_norm": lambda x, n: (F.layer_norm(x.mT, [4]), F.layer_norm(x.mT, [4], weight(x, 4))),
    "rms_norm": lambda x, n: (
        F.rms_norm(x.mT * 300, [4]),
        F.rms_norm(x.mT / 1e3, [4], weight(x, 4)),
    ),
    "group_norm": lambda x, n: (F.group_norm(x, 2, *weight(x, 2, 4)), F.instance_norm(x)),
    "batch_norm": lambda x, n: (
        F.batch_norm(x, weight(x, 4), weight(x, 4).abs(), *weight(x, 2, 4)),
        F.batch_norm(x * 300, None, None, training=True),
    ),
    "conv1d": lambda x, n: (
        F.conv1d(x, weight(x, 6, 2, 3), weight(x, 6), stride=2, padding=2, dilation=2, groups=2),
        F.conv1d(x, weight(x, 2, 4, 3), padding="same"),
    ),
    "conv2d": lambda x, n: F.conv2d(x[:, None], weight(x, 3, 1, 2, 3), padding=(1, 0)),
    "conv3d": lambda x, n: F.conv3d(x[:, None, None], weight(x, 2, 1, 1, 2, 2)),
    "transposed": lambda x, n: (
        F.conv_transpose1d(x, weight(x, 4, 3, 3), weight(x, 6), 2, 1, 1, 2, 2),
        F.conv_transpose2d(x[:, None], weight(x, 1, 2, 2, 3), stride=(2, 3)),
    ),
    "max_pool": lambda x, n: F.max_pool2d(x[:, None], 3, (2, 1), 1),
    "average_pool": lambda x, n: F.avg_pool1d(x * 9e3, 3, 1, 1, count_include_pad=False),
}

# These need static sizes.
IMAGES = {
    "ceil_mode": lambda x, n: (
        F.max_pool1d(x, 2, 2, dilation=2, ceil_mode=True),
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 3, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    ),
    "adaptive": lambda x, n: (F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_avg_pool1d(x, 1)),
    "nearest": lambda x, n: (
        F.interpolate(x[None, ..., :4], (4, 7)),
        F.interpolate(x, scale_factor=1.7),
        F.interpolate(x, 5, mode="nearest-exact"),
    ),
    "linear": lambda x, n: (
        F.interpolate(x[None], (7, 5), mode="bilinear"),
        F.interpolate(x, 11, mode="linear", align_corners=True),
    ),
    "volumes": lambda x, n: (
        F.max_pool3d(x[None], 2),
        F.avg_pool3d(x[None].float(), 2),
        F.interpolate(x[None, None], (3, 5, 4), mode="trilinear"),
    ),
    "cubic": lambda x, n: F.interpolate(x[None], (6, 9), mode="bicubic"),
    "antialias": lambda x, n: F.interpolate(
        x[None].float(), (3, 4), mode="bicubic", antialias=True
    ),
    "patches": lambda x, n: (
        F.unfold(x[None], 2),
        x.unfold(2, 3, 2),
        F.pixel_shuffle(x[..., None], 2),
    ),
    "folds": lambda x, n: (
        folded(x[None], kernel_size=2, stride=2),
        folded(x, kernel_size=(1, 3), stride=(1, 3), padding=(0, 1)),
        folded(x[None], kernel_size=3, stride=2, padding=1),
        folded(x[None], kernel_size=(2, 3), stride=(3, 1), dilation=(1, 2)),
    ),
    "buckets": lambda x, n: torch.bucketize(x, torch.linspace(-1, 1, 5)),
}

EDGES = {
    "extremes": lambda x, n: (x.amax(2), x.amin(2), x.argmax(2), x.argmin(2), F.max_pool1d(x, 2)),
    "choices": lambda x, n: (x.maximum(x.flip(2)), x.minimum(x.flip(2)), x.clamp(-1, 1), x.relu()),
    "tests": lambda x, n: (
        x.isnan(),
        x.isinf(),
        x.isfinite(),
        x != x,
        x.bool(),
        ~(x < 1),
        x.sign(),
    ),
    "near_zero": lambda x, n: (x.log1p(), x.expm1(), F.elu(x), F.celu(x, 0.5)),
    "tails": lambda x, n: (F.softplus(x), x.sigmoid(), F.logsigmoid(x), x.logsumexp(2)),
    "repair": lambda x, n: x.nan_to_num(1, 2, 3),
    "sorts": lambda x, n: x.sort(2)[0],
}
EDGE_VALUES = [
    [-math.inf] * 6,
    [math.inf] * 6,
    [1, math.nan, 3, math.nan, -1.5, 0],
    [math.inf, -math.inf, 12, 15, 19, -15],
    [1e-9, -1e-9, 1e-4, -1e-4, 0.05, -0.2],
    [-math.inf, -6e4, 6e4, 0.12, -0.09, 100],
    [-math.inf, -math.inf, -6e4, -math.inf, -6e4, -math.inf],
    [0, 0, 0, 0, 0, 0],
]

GROUPS = {
    "arithmetic": ARITHMETIC,
    "reductions": REDUCTIONS,
    "layout": LAYOUT,
    "indexing": INDEXING,
    "layers": LAYERS,
    "images": IMAGES,
    "edges": EDGES,
}
RUNS = [
    *((group, "float32", group not in ("images", "edges")) for group in GROUPS),
    *((group, "float16", False) for group in ("arithmetic", "reductions", "layers", "edges")),
    ("edges", "bfloat16", False),
]
_TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


class Cases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, x, n):
        results = {name: case(x, n) for name, case in self.cases.items()}
        tuples = {name: y if isinstance(y, tuple) else (y,) for name, y in results.items()}
        return {f"{name}_{i}": y for name, ys in tuples.items() for i, y in enumerate(ys)}


def faults(cases, dtype, is_dynamic, serve):
    """The outputs that differ from PyTorch's. `serve` makes a function of a module and weights."""
    is_edges = all(case in EDGES.values() for case in cases.values())
    random = torch.Generator().manual_seed(1)

    def sample(batch, length):
        x = torch.randn(batch, 4, length, generator=random)
        x = torch.tensor(EDGE_VALUES).reshape(2, 4, 6) if is_edges else x
        return x.to(getattr(torch, dtype)), torch.randint(-3, 4, x.shape, generator=random)

    module, shape = Cases(cases), [(2, 3), 4, (6, 9)]
    mod, params = from_torch(module, sample(2, 7), {"x": shape, "n": shape} if is_dynamic else None)
    run, found = serve(mod, params), {}
    for x, n in [sample(3, 9), sample(2, 6)] if is_dynamic else [sample(2, 7)]:
        outputs = run(x=x.float().numpy().astype(dtype), n=n.numpy())
        for (name, wanted), output in zip(module(x, n).items(), outputs, strict=True):
            same_type = str(wanted.dtype) == f"torch.{output.dtype}"
            output, wanted = output.astype("float64"), wanted.double().numpy()
            # Small results of ordinary inputs are differences of large terms. Edges have no excuse.
            finite = np.abs(wanted[np.isfinite(wanted)])
            scale = 1e-30 if is_edges or not finite.size else np.median(finite)
            limit = _TOLERANCES[dtype]
            slack = limit * scale + (6e-8 if dtype == "float16" else 0)
            if not (
                same_type
                and output.shape == wanted.shape
                and np.allclose(output, wanted, limit, slack, equal_nan=True)
            ):
                found[name] = output, wanted
    return found
