"""Configs of kernels/rotary/."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import Rotary, RotaryProjection, Workload
from ...workloads.dtypes import DTYPES, FLOAT8
from ...workloads.views import COLUMN
from ..config import Config, Members
from ..gemm.hopper import HopperGemm
from ..parts import first_unmet, reads_only_vectors

_LAUNCH_CYCLES, _BYTES_A_CYCLE = 3000, 1000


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
        return {"Element": DTYPES[rotary.rows.dtype].cuda, **_members(rotary, rotary)}

    def always_takes(self, rotary: Rotary) -> bool:
        return True

    def __str__(self) -> str:
        return "a warp for each head"


@dataclass(frozen=True)
class HopperRotaryGemm(HopperGemm):
    """The configs of Hopper's GEMM whose tiles hold whole heads."""

    serves: ClassVar[Any] = RotaryProjection
    stored_name = "HopperRotaryGemm"
    version = 1
    tiles: ClassVar = {**HopperGemm.tiles, "single": {64: (32, 64, 96, 128, 192, 256)}}

    @classmethod
    def candidates(cls, workload: Any, options: Options) -> Iterator[Self]:
        gemm, rotary = workload.pair
        for config in () if cls.refusal(workload, options) else super().candidates(gemm, options):
            if config.result_width(gemm.is_paired) % rotary.rotation.head == 0:
                yield config

    @classmethod
    def refusal(cls, workload: Any, options: Options) -> str | None:
        gemm, rotation = workload.producer, workload.consumer.rotation
        needs = {
            "a Hopper GPU": options.gpu.has_wgmma,
            "heads that fill a tile": any(n % rotation.head == 0 for n in cls.tiles["single"][64])
            and rotation.head % 8 == 0,
            "partners that are neighbours or a multiple of 8 apart": rotation.distance == 1
            or rotation.distance % 8 == 0,
            "aligned 16-bit or fp8 operands": gemm.a.dtype in (workload.outputs[0].dtype, *FLOAT8)
            and DTYPES[workload.outputs[0].dtype].bytes == 2
            and HopperGemm(64, 64, "single", 4).always_takes(gemm),
            "an epilogue that reads only vectors": reads_only_vectors(gemm),
        }
        return first_unmet(needs)

    @classmethod
    def cycles_of(cls, configs: Sequence[Self], workload: Any, gpu: Gpu) -> Sequence[float]:
        gemm, rotary = workload.pair
        plain = list(HopperGemm.candidates(gemm, Options(gpu.sm)))
        apart = min(HopperGemm.cycles_of(plain, gemm, gpu)) + WarpRotary().cycles(rotary, gpu)
        return [each / apart for each in super().cycles_of(configs, gemm, gpu)]

    def template(self, workload: Workload) -> tuple[str, ...]:
        return "RotaryGemm", "kernels/rotary/hopper.cuh", *self.atom_headers

    def members(self, workload: Any) -> Members:
        return {**super().members(workload.producer), **_members(workload.consumer, workload)}

    def launch_count(self, workload: Any) -> int:
        return super().launch_count(workload.producer)

    def always_takes(self, workload: Any) -> bool:
        return True

    def __str__(self) -> str:
        return f"{super().__str__()} rotary"


def _members(rotary: Rotary, call: Workload) -> Members:
    return {
        "kHead": rotary.rotation.head,
        "kDistance": rotary.rotation.distance,
        "kRotatedColumns": rotary.rotation.columns,
        "kHeadEpsilon": repr(rotary.rotation.epsilon or 0.0),
        "kTable": call.number_of(rotary.table),
        "kGain": call.number_of(rotary.gain),
    }
