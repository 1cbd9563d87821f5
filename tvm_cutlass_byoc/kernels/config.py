"""What every config has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Generic, Self, TypeVar

from ..gpus import Gpu
from ..options import Options
from ..workloads import Workload

W = TypeVar("W", bound=Workload)
# A C++ struct's members: a name that starts with "k" is a constant, and any other is a type.
Members = dict[str, int | str]


@dataclass(frozen=True)
class Config(ABC, Generic[W]):
    """Tuning logs store its fields, each under its name or its metadata's `stored_as`."""

    serves: ClassVar[type[Workload]]
    stored_name: ClassVar[str]  # Its family's name in tuning logs, so it must never change.
    version: ClassVar[int]  # Raise it with any change that may alter which config is the fastest.
    kernel: ClassVar[tuple[str, ...]] = ()  # Its `template`, where that never varies.
    # A card may refuse a TMA map or a cluster at any size, so such a kernel always has a fallback.
    uses_tma: ClassVar[bool] = False
    # Such a config has no cost. It serves only where tuning has checked and timed it on the card.
    needs_trial: ClassVar[bool] = False
    # The constants of `cycles`. `python -m benchmarks.cost_model fit` prints them from timings.
    fitted: ClassVar[dict[str, float]] = {}

    @classmethod
    @abstractmethod
    def candidates(cls, workload: W, options: Options) -> Iterator[Self]:
        """The configs that take a static workload."""

    @abstractmethod
    def cycles(self, workload: W, gpu: Gpu) -> float:
        """How long a static workload should take. Only the ratios among its configs count."""

    @abstractmethod
    def always_takes(self, workload: W) -> bool:
        """Whether the kernel takes the workload whatever values its symbols have."""

    @abstractmethod
    def __str__(self) -> str:
        """A short name for people."""

    @classmethod
    def is_offered(cls, options: Options) -> bool:
        """Whether a build with these options may use the family at all."""
        return True

    @classmethod
    def cycles_of(cls, configs: Sequence[Self], workload: W, gpu: Gpu) -> Sequence[float]:
        """The `cycles` of each. A family with many configs works them out together."""
        return [config.cycles(workload, gpu) for config in configs]

    @classmethod
    def plainest(cls, workload: W, options: Options) -> Self:
        return next(cls.candidates(workload, options))

    @classmethod
    def refusal(cls, workload: W, options: Options) -> str | None:
        """Why no config of this family takes a fused workload, which may be dynamic."""
        return None

    def template(self, workload: W) -> tuple[str, ...]:
        """The kernel's class template, then the headers that it needs."""
        return self.kernel

    def members(self, workload: W) -> Members:
        """The template's `Config`."""
        return {}

    @property
    def runtime_setting(self) -> int:
        """The one field that reaches the kernel as an argument, and so needs no recompiling."""
        return 0

    def launch_count(self, workload: W) -> int:
        return 1

    def condition(self, workload: W, options: Options) -> str | None:
        """`cycles < 1` in C++, for a fused kernel whose speed does not follow its work alone."""
        return None

    def to_json(self) -> dict[str, Any]:
        stored = {key: getattr(self, name) for key, name in self._stored_fields().items()}
        return {"family": self.stored_name, **stored}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        names = cls._stored_fields()
        return cls(**{names[key]: value for key, value in stored.items() if key != "family"})

    @classmethod
    def _stored_fields(cls) -> dict[str, str]:
        keys = {each.name: each.metadata.get("stored_as", each.name) for each in fields(cls)}
        return {key: name for name, key in keys.items() if key}


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def longest(*cycles: Any) -> Any:
    """The time under several limits. Those that are close together also delay each other."""
    return sum(each**5 for each in cycles) ** 0.2
