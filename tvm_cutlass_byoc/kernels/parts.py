"""The config of a fused workload that does not fuse it, and what those that do share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from ..gpus import Gpu
from ..options import Options
from ..workloads import Fused, Gemm
from .config import Config


@dataclass(frozen=True)
class RunParts(Config[Fused]):
    """Each part runs its own kernel. It is the unit of a fused kernel's untimed cost."""

    # Which kernels those are, for the profiler. They have their own entries in a log.
    configs: tuple[Config, ...] = field(default=(), compare=False, metadata={"stored_as": None})

    serves = Fused
    stored_name = "Parts"
    version = 1

    @classmethod
    def candidates(cls, workload: Fused, options: Options) -> Iterator[Self]:
        yield cls()

    def cycles(self, workload: Fused, gpu: Gpu) -> float:
        return 1.0

    def always_takes(self, workload: Fused) -> bool:
        return True

    def __str__(self) -> str:
        return "the parts, one by one"


def first_unmet(needs: Mapping[str, object]) -> str | None:
    """A fused kernel's `refusal`, from each thing that it needs and whether that holds."""
    return next((f"one kernel for both needs {n}" for n, has in needs.items() if not has), None)


def reads_only_vectors(gemm: Gemm) -> bool:
    return all(source.kind in ("PerColumn", "PerRow") for source in gemm.epilogue.sources)
