"""Networks that are more than matmuls, attention and plain convolutions, with random weights.

Each builder gives a module and its inputs by name. `small` gives a size that a CPU runs at once.
"""

import fnmatch
import functools
import itertools
import random

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn


class Call(nn.Module):
    """Calls a model by position, and gives its first output."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return torch.utils._pytree.tree_leaves(self.model(x))[0]


def _images(batch, side, channels=3):
    return {"x": torch.randn(batch, channels, side, side)}


def _timm(name, small=False):
    import timm

    model = timm.create_model(name)
    channels, side, _ = model.pretrained_cfg["input_size"]
    is_resizable = small and not model.pretrained_cfg.get("fixed_input_size")
    return Call(model), _images(2 if small else 32, 96 if is_resizable else side, channels)


def _convolutions(inputs, outputs):
    layers = (
        (nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for width in (inputs, outputs)
    )
    return nn.Sequential(*(each for layer in layers for each in layer))


class UNet(nn.Module):
    def __init__(self, widths, labels=2):
        super().__init__()
        self.down = nn.ModuleList(map(_convolutions, (3, *widths), widths))
        narrower = widths[-2::-1]
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in narrower)
        self.merge = nn.ModuleList(_convolutions(2 * n, n) for n in narrower)
        self.head = nn.Conv2d(widths[0], labels, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


def _unet(small=False):
    widths = (16, 32, 64) if small else (64, 128, 256, 512)
    return UNet(widths), _images(*(2, 16) if small else (8, 256))


def _normed_convolution(inputs, outputs):
    return nn.GroupNorm(32, inputs, 1e-6), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        layers = *_normed_convolution(inputs, outputs), *_normed_convolution(outputs, outputs)
        self.body = nn.Sequential(*layers)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return self.skip(x) + self.body(x)


class PixelAttention(nn.Module):
    """One head as wide as the channels."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(32, width, 1e-6)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose(1, 2)[:, None]
        mixed = F.scaled_dot_product_attention(self.q(tokens), self.k(tokens), self.v(tokens))
        return x + self.out(mixed[:, 0]).transpose(1, 2).reshape(x.shape)


def _latent_decoder(small=False):
    widths = (64, 32) if small else (512, 512, 256, 128)
    width = widths[0]
    layers = [nn.Conv2d(4, width, 3, padding=1), Residual(width, width), PixelAttention(width)]
    for level, (inputs, outputs) in enumerate(zip((width, *widths), widths, strict=False)):
        if level:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, inputs, 3, padding=1)]
        layers += [Residual(inputs, outputs), Residual(outputs, outputs)]
    decoder = nn.Sequential(*layers, *_normed_convolution(widths[-1], 3))
    return Call(decoder), _images(1, 8 if small else 64, channels=4)


def _segformer(small=False):
    sizes = {"depths": [1] * 4, "decoder_hidden_size": 32} if small else {}
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150, **sizes))
    return Call(model), _images(*(2, 64) if small else (8, 512))


def _sam(small=False):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "image_size": 128, "window_size": 3}
    layers = {"num_hidden_layers": 3, "global_attn_indexes": [2]}
    config = hf.SamVisionConfig(**layers, **sizes if small else {})
    return Call(hf.SamVisionModel(config)), _images(1, config.image_size)


def _perceptron(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(each for pair in pairs for each in (nn.Linear(*pair), nn.ReLU())))


class Dlrm(nn.Module):
    """Bags of embeddings and a dense vector meet in dot products, of which there are a square."""

    def __init__(self, bags, rows, width):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="mean") for _ in range(bags))
        self.bottom = _perceptron(13, 4 * width, 2 * width, width)
        top = _perceptron((bags + 1) ** 2 + width, 8 * width, 8 * width, 4 * width, 2 * width)
        self.top = nn.Sequential(top, nn.Linear(2 * width, 1))

    def forward(self, dense, ids):
        x = self.bottom(dense)
        vectors = torch.stack([x, *(bag(ids[:, n]) for n, bag in enumerate(self.bags))], 1)
        products = vectors @ vectors.transpose(1, 2)
        return self.top(torch.cat([x, products.flatten(1)], 1)).sigmoid()


def _dlrm(small=False):
    batch, bags, rows, width = (6, 4, 50, 16) if small else (2048, 26, 20_000, 128)
    inputs = {"dense": torch.randn(batch, 13), "ids": torch.randint(rows, (batch, bags, 8))}
    return Dlrm(bags, rows, width), inputs


class Splade(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = hf.BertForMaskedLM(config)

    def forward(self, ids, mask):
        logits = self.model(ids, mask).logits
        return (logits.relu().log1p() * mask[..., None]).amax(1)


def _splade(small=False):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    sizes = {"num_hidden_layers": 1, "vocab_size": 122, **sizes} if small else {}
    config = hf.BertConfig(**{"num_hidden_layers": 6, "use_cache": False} | sizes)
    batch, seq = (2, 16) if small else (32, 256)
    lengths = torch.tensor([*[seq] * (batch - 1), seq - seq // 4])
    mask = (torch.arange(seq) < lengths[:, None]).long()
    return Splade(config), {"ids": torch.randint(config.vocab_size, (batch, seq)), "mask": mask}


class DitBlock(nn.Module):
    """Each sample's condition gives its norms their gains and shifts, and gates its branches."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(up, nn.GELU("tanh"), down)

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x, condition):
        terms = self.modulation(condition)[:, None].chunk(6, 2)
        for branch, (shift, gain, gate) in (self.attend, terms[:3]), (self.mlp, terms[3:]):
            x = x + gate * branch(self.norm(x) * (1 + gain) + shift)
        return x


class Dit(nn.Module):
    def __init__(self, blocks, width, heads):
        super().__init__()
        self.blocks = nn.ModuleList(DitBlock(width, heads) for _ in range(blocks))

    def forward(self, x, condition):
        for block in self.blocks:
            x = block(x, condition)
        return x


def _dit(small=False):
    batch, seq, blocks, width, heads = (2, 16, 2, 48, 2) if small else (8, 256, 6, 1152, 16)
    inputs = {"x": torch.randn(batch, seq, width), "condition": torch.randn(batch, width)}
    return Dit(blocks, width, heads), inputs


NETWORKS = {
    "efficientnet": functools.partial(_timm, "efficientnet_b0"),
    "mobilenet": functools.partial(_timm, "mobilenetv3_large_100"),
    "inception": functools.partial(_timm, "inception_v3"),
    "unet": _unet,
    "decoder": _latent_decoder,
    "segformer": _segformer,
    "sam": _sam,
    "dlrm": _dlrm,
    "splade": _splade,
    "dit": _dit,
}
# Models of transformers that run on one image, or on ids alone, in their default configuration.
_IMAGE_MODELS = (
    *("Beit", "Bit", "ConvNext", "ConvNextV2", "Cvt", "DeiT", "Dinov2", "FocalNet", "Hiera"),
    *("Levit", "MobileNetV1", "MobileNetV2", "MobileViT", "MobileViTV2", "PoolFormer", "Pvt"),
    *("PvtV2", "RegNet", "SwiftFormer", "Swin", "Swinv2"),
)
_TEXT_MODELS = (
    *("ConvBert", "DistilBert", "Electra", "Ernie", "MobileBert", "MPNet", "RoFormer"),
    "SqueezeBert",
)
_LARGE = ("*large*", "*huge*", "*giant*", "*gigantic*", "*xl*", "*so400m*", "*enormous*", "test_*")


def _transformers(name, small=False):
    kind = getattr(hf, f"{name}Model")
    config = kind.config_class()
    if name in _TEXT_MODELS:
        ids = torch.randint(2, config.vocab_size, (2, 16) if small else (32, 256))
        return Call(kind(config)), {"x": ids}
    side = getattr(config, "image_size", 224)
    return Call(kind(config)), _images(2 if small else 32, side if type(side) is int else side[0])


def draw(seed, count=10):
    """Names for `network`: half from timm, each of another family, and half from transformers."""
    import timm

    chance = random.Random(seed)

    def members(family):
        names = timm.list_models(module=family, pretrained=True, include_tags=False)
        names = sorted({name.partition(".")[0] for name in names})
        return [name for name in names if not any(fnmatch.fnmatch(name, x) for x in _LARGE)]

    families = chance.sample(list(filter(members, sorted(timm.list_modules()))), count // 2)
    others = chance.sample(_IMAGE_MODELS + _TEXT_MODELS, count - count // 2)
    return [
        *(f"timm/{chance.choice(members(family))}" for family in families),
        *(f"transformers/{name}" for name in others),
    ]


def network(name, small=False):
    """One of NETWORKS, `timm/NAME` or `transformers/NAME`. Every process gets the same weights.

    No bias, gain or table is left all zeros or all ones, so faults show. Batch norms learn their
    statistics from a few of the inputs, which keeps activations at the size that training gives.
    """
    torch.manual_seed(0)
    library, _, model = name.partition("/")
    builders = {"timm": _timm, "transformers": _transformers}
    module, inputs = builders[library](model, small) if model else NETWORKS[name](small)
    for weight in module.eval().requires_grad_(False).parameters():
        if weight.ndim == 1 or not weight.any():
            weight.add_(0.05 * torch.randn_like(weight))
    norms = [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        module(**{key: x[:4] for key, x in inputs.items()})
    return module.eval(), inputs
