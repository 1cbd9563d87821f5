"""Configs of kernels/rotary/."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import Gemm, Rotary, RotaryProjection, Workload
from ...workloads.dtypes import DTYPES, FLOAT8
from ...workloads.views import COLUMN
from ..config import Config, Members
from ..gemm.hopper import HopperGemm
from ..gemm.mma import MmaGemm
from ..parts import first_unmet, reads_only_vectors

_LAUNCH_CYCLES, _BYTES_A_CYCLE = 3000, 1000
# More tiles of the mma.sync GEMM, for the heads that are wider than its usual warps.
_WIDE_WARPS = (
    (128, 256, 32, 128, 64, 4),
    (128, 128, 32, 128, 128, 3),
    (128, 128, 32, 128, 64, 3),
    (64, 128, 16, 128, 128, 4),
    (64, 96, 16, 96, 128, 4),
    (64, 64, 16, 64, 128, 6),
    (32, 128, 16, 128, 128, 4),
    (32, 64, 16, 64, 128, 8),
)


@dataclass(frozen=True)
class WarpRotary(Config[Rotary]):
    serves = Rotary
    stored_name = "WarpRotary"
    version = 1
    kernel = "Rotary", "kernels/rotary/rotary.cuh"

    @classmethod
    def candidates(cls, rotary: Rotary, options: Options) -> Iterator[Self]:
        yield cls()

    def cycles(self, rotary: Rotary, gpu: Gpu) -> float:
        elements = (rotary.work * rotary.rows.shape[COLUMN]).coefficient
        return _LAUNCH_CYCLES + 2 * elements * DTYPES[rotary.rows.dtype].bytes / _BYTES_A_CYCLE

    def members(self, rotary: Rotary) -> Members:
        return _members(rotary, rotary)

    def always_takes(self, rotary: Rotary) -> bool:
        return True

    def __str__(self) -> str:
        return "a warp for each head"


class _InGemm(Config[Any]):
    """Makes a GEMM's family one whose epilogue also rotates."""

    serves: ClassVar[Any] = RotaryProjection
    plain: ClassVar[Any]  # The GEMM's own family.

    @property
    @abstractmethod
    def held_columns(self) -> int:
        """The columns of a row that one warp holds, which must be whole heads."""

    @classmethod
    @abstractmethod
    def widths(cls) -> Iterable[int]:
        """The `held_columns` that the family has."""

    @classmethod
    @abstractmethod
    def loads(cls, gemm: Gemm) -> bool:
        """Whether the main loop always takes these operands."""

    @classmethod
    def candidates(cls, workload: Any, options: Options) -> Iterator[Self]:
        gemm, rotary = workload.pair
        if not cls.refusal(workload, options):
            configs = super().candidates(gemm, options)
            yield from (c for c in configs if c.held_columns % rotary.rotation.head == 0)

    @classmethod
    def refusal(cls, workload: Any, options: Options) -> str | None:
        gemm, rotation = workload.producer, workload.consumer.rotation
        needs = {
            "heads that fill a tile": any(n % rotation.head == 0 for n in cls.widths())
            and rotation.head % 8 == 0,
            "partners that are neighbours or a multiple of 8 apart": rotation.distance == 1
            or rotation.distance % 8 == 0,
            "aligned 16-bit or fp8 operands": gemm.a.dtype in (workload.outputs[0].dtype, *FLOAT8)
            and DTYPES[workload.outputs[0].dtype].bytes == 2
            and cls.loads(gemm),
            "an epilogue that reads only vectors": reads_only_vectors(gemm),
        }
        return first_unmet(needs)

    @classmethod
    def cycles_of(cls, configs: Sequence[Self], workload: Any, gpu: Gpu) -> Sequence[float]:
        gemm, rotary = workload.pair
        plain = list(cls.plain.candidates(gemm, Options(gpu.sm)))
        apart = min(cls.plain.cycles_of(plain, gemm, gpu)) + WarpRotary().cycles(rotary, gpu)
        return [each / apart for each in super().cycles_of(configs, gemm, gpu)]

    def members(self, workload: Any) -> Members:
        return {**super().members(workload.producer), **_members(workload.consumer, workload)}

    def launch_count(self, workload: Any) -> int:
        return super().launch_count(workload.producer)

    def always_takes(self, workload: Any) -> bool:
        return True

    def __str__(self) -> str:
        return f"{self.plain.__str__(self)} rotary"


@dataclass(frozen=True)
class HopperRotaryGemm(_InGemm, HopperGemm):
    plain = HopperGemm
    stored_name = "HopperRotaryGemm"
    version = 2
    # A rotation leaves no registers for the widest tiles of ping-pong.
    tiles: ClassVar = {
        **HopperGemm.tiles,
        "single": {64: (32, 64, 96, 128, 192, 256)},
        "pingpong": {**HopperGemm.tiles["pingpong"], 128: (64, 96, 128)},
    }

    @classmethod
    def is_offered(cls, options: Options) -> bool:
        return options.gpu.has_wgmma

    @property
    def held_columns(self) -> int:
        return self.result_width(is_paired=False)

    @classmethod
    def widths(cls) -> Iterable[int]:
        return cls.tiles["single"][64]

    @classmethod
    def loads(cls, gemm: Gemm) -> bool:
        return HopperGemm(64, 64, "single", 4).always_takes(gemm)

    def template(self, workload: Workload) -> tuple[str, ...]:
        return "RotaryGemm", "kernels/rotary/hopper.cuh", *self.atom_headers


@dataclass(frozen=True)
class MmaRotaryGemm(_InGemm, MmaGemm):
    plain = MmaGemm
    stored_name = "MmaRotaryGemm"
    version = 1
    kernel = "MmaRotaryGemm", "kernels/rotary/mma.cuh"
    tiles: ClassVar = (*MmaGemm.tiles, *_WIDE_WARPS)

    @property
    def held_columns(self) -> int:
        return self.warp_n

    @classmethod
    def widths(cls) -> Iterable[int]:
        return (tile[3] for tile in cls.tiles)

    @classmethod
    def loads(cls, gemm: Gemm) -> bool:
        config = MmaGemm(*cls.tiles[0])
        return config.always_takes(gemm) and config.run(gemm) > 1

    def members(self, workload: Any) -> Members:
        """A column's partner must lie in the same lane."""
        members, rotation = super().members(workload), workload.consumer.rotation
        apart = rotation.head if rotation.distance == 1 else rotation.distance
        return {**members, "kRun": math.gcd(int(members["kRun"]), rotation.head // 4, apart // 4)}


def _members(rotary: Rotary, call: Workload) -> Members:
    return {
        "Element": DTYPES[rotary.rows.dtype].cuda,
        "kHead": rotary.rotation.head,
        "kDistance": rotary.rotation.distance,
        "kRotatedColumns": rotary.rotation.columns,
        "kHeadEpsilon": repr(rotary.rotation.epsilon or 0.0),
        "kTable": call.number_of(rotary.table),
        "kGain": call.number_of(rotary.gain),
    }
