"""Configs of kernels/attention/."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..options import Options
from ..workloads import Attention
from ..workloads.dtypes import DTYPES
from ..workloads.views import COLUMN
from .base import Config, Members, ceil_div, shared_memory

_TILES = ((64, 32), (64, 64), (64, 96), (64, 128), (128, 64), (128, 96), (128, 128), (192, 64))


@dataclass(frozen=True)
class AttentionConfig(Config[Attention]):
    products: str  # "hopper", "ampere" or "scalar".
    queries: int
    keys: int
    blocks_per_sm: int

    serves = Attention

    @classmethod
    def candidates(cls, attention: Attention, options: Options) -> Iterator[Self]:
        size = DTYPES[attention.query.dtype].bytes
        products = "scalar" if size == 4 else "hopper" if options.sm == 90 else "ampere"
        head, value_head = _heads(attention)
        key_row, value_row = (ceil_div(width * size, 128) * 128 for width in (head, value_head))
        for queries, keys in _TILES[:1] if products == "scalar" else _TILES:
            needed = queries * max(key_row, value_row) + 2 * keys * (key_row + value_row + 4)
            registers = keys * 3 // 4 + value_row // size // 2 + 44
            blocks = min(
                shared_memory(options.sm) // (needed + 1024), 32768 // queries // registers
            )
            if needed <= shared_memory(options.sm) and (registers <= 255 or keys == 32):
                yield cls(products, queries, keys, 1 if products == "scalar" else max(blocks, 1))

    @property
    def template(self) -> tuple[str, ...]:
        return f"{self.products.title()}Attention", f"kernels/attention/{self.products}.cuh"

    def members(self, attention: Attention) -> Members:
        head, value_head = _heads(attention)
        members: Members = {
            "Element": DTYPES[attention.query.dtype].cuda,
            "Bias": DTYPES[(attention.bias or attention.query).dtype].cuda,
            "kBiasKind": f"BiasKind::k{attention.bias_kind}",
            "kCausal": f"Causal::k{attention.causal}",
            "kHead": head,
            "kValueHead": value_head,
            "kQueries": self.queries,
            "kKeys": self.keys,
            "kBlocksPerSm": self.blocks_per_sm,
        }
        if self.products == "hopper":
            types = "F32F16F16" if attention.query.dtype == "float16" else "F32BF16BF16"
            along, across = "gmma::Major::K", "gmma::Major::MN"
            members["ScoreAtom"] = f"gmma::MMA_64x{self.keys}x16_{types}_SS<{along}, {along}>"
            members["BlendAtom"] = f"gmma::MMA_64x64x16_{types}_RS<{along}, {across}>"
        return members

    def always_takes(self, attention: Attention) -> bool:
        return True

    def __str__(self) -> str:
        name = {"hopper": "wgmma", "ampere": "mma", "scalar": "fma"}[self.products]
        return f"{name} {self.queries}x{self.keys} blocks={self.blocks_per_sm}"


def _heads(attention: Attention) -> tuple[int, int]:
    return attention.query.shape[COLUMN].coefficient, attention.value.shape[COLUMN].coefficient
