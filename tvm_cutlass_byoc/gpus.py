"""What is known of each kind of GPU. A new one is a row."""

from dataclasses import dataclass
from typing import Any

_KIB = 1024
_GEFORCE_RATE = 256


@dataclass(frozen=True)
class Card:
    """What differs among the cards of one compute capability, beside their multiprocessors."""

    rate: int  # The fp16 multiply-adds that mma.sync sums in fp32, a cycle and multiprocessor.
    bandwidth: int  # The bytes that its memory moves in a multiprocessor's cycle.
    l2_mib: int


@dataclass(frozen=True)
class Gpu:
    sm: int  # Its compute capability.
    shared_kib: int  # Each multiprocessor has this much shared memory.
    # The count and the speeds are a typical card's. Options take them from the card at hand.
    multiprocessors: int
    card: Card
    # wgmma and tcgen05 exist only in a target of their own, which no other generation runs.
    own_target: str = ""
    # The first release that knows it. No nvcc before 12.5 has cudaGetDriverEntryPointByVersion.
    oldest_nvcc: tuple[int, int] = (12, 5)

    @property
    def has_wgmma(self) -> bool:
        return self.sm == 90

    @property
    def has_float8(self) -> bool:
        """Whether its tensor cores multiply fp8, as they do from Ada on."""
        return self.sm >= 89

    @property
    def tensor_speed(self) -> float:
        """A multiprocessor's rate of mma.sync, over that of Hopper, where costs are measured."""
        return self.card.rate / GPUS[90].card.rate

    def nvcc_targets(self, needs_own: bool = False) -> list[str]:
        """Where it can, a build also holds its PTX, which the driver compiles for a newer GPU."""
        is_own = self.has_wgmma or needs_own
        arch, codes = (self.own_target, ["sm"]) if is_own else (str(self.sm), ["sm", "compute"])
        return [f"-gencode=arch=compute_{arch},code={code}_{arch}" for code in codes]

    def runs_on(self, sm: int) -> bool:
        """Whether a card of that compute capability runs what was built for this GPU."""
        return sm == self.sm if self.has_wgmma else sm >= self.sm

    @property
    def block_limit(self) -> int:
        """The shared memory that a kernel may ask for, on every GPU that runs this one's builds."""
        return min(gpu.shared_memory() for gpu in GPUS.values() if self.runs_on(gpu.sm))

    def shared_memory(self, blocks: int = 1) -> int:
        """The bytes that each of several blocks on one multiprocessor may use. CUDA keeps 1 KiB."""
        return (self.shared_kib // blocks - 1) * _KIB

    def resident(self, shared_bytes: Any) -> Any:
        """How many blocks of this size one multiprocessor's shared memory holds."""
        return self.shared_kib * _KIB // (shared_bytes + _KIB)

    def rate_of(self, name: str) -> int:
        """`Card.rate` for a card of this GPU. A GeForce sums in fp32 at half the others' rate."""
        return _GEFORCE_RATE if "GeForce" in name else max(self.card.rate, 2 * _GEFORCE_RATE)


GPUS = {
    gpu.sm: gpu
    for gpu in (
        Gpu(80, 164, 108, Card(1024, 1370, 40)),  # A100
        Gpu(86, 100, 82, Card(256, 550, 6)),  # RTX 3090
        Gpu(87, 164, 16, Card(1024, 160, 4)),  # AGX Orin
        Gpu(89, 100, 128, Card(256, 400, 72)),  # RTX 4090
        Gpu(90, 228, 132, Card(1300, 1700, 50), "90a"),  # H100
        Gpu(100, 228, 148, Card(1024, 4000, 126), "100f", oldest_nvcc=(12, 8)),  # B200
        Gpu(103, 228, 148, Card(1024, 4000, 126), "100f", oldest_nvcc=(12, 9)),  # B300
        Gpu(110, 228, 20, Card(1024, 170, 32), oldest_nvcc=(13, 0)),  # AGX Thor
        Gpu(120, 100, 170, Card(256, 740, 96), oldest_nvcc=(12, 8)),  # RTX 5090
        Gpu(121, 100, 48, Card(512, 115, 24), oldest_nvcc=(12, 9)),  # GB10
    )
}
