"""What is known of each kind of GPU. A new one is a row."""

from dataclasses import dataclass

_KIB = 1024


@dataclass(frozen=True)
class Gpu:
    sm: int  # Its compute capability.
    shared_kib: int  # Each multiprocessor has this much shared memory.
    multiprocessors: int  # The count is a typical card's. Options take it from the card at hand.
    # wgmma exists only in Hopper's architecture-specific target, which no other GPU runs.
    has_wgmma: bool = False
    # The first release that knows it. No nvcc before 12.5 has cudaGetDriverEntryPointByVersion.
    oldest_nvcc: tuple[int, int] = (12, 5)

    @property
    def has_float8(self) -> bool:
        """Whether its tensor cores multiply fp8, as they do from Ada on."""
        return self.sm >= 89

    @property
    def nvcc_targets(self) -> list[str]:
        """Where it can, a build also holds its PTX, which the driver compiles for a newer GPU."""
        arch, codes = (f"{self.sm}a", ["sm"]) if self.has_wgmma else (self.sm, ["sm", "compute"])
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


GPUS = {
    gpu.sm: gpu
    for gpu in (
        Gpu(80, 164, 108),
        Gpu(86, 100, 82),
        Gpu(87, 164, 16),
        Gpu(89, 100, 128),
        Gpu(90, 228, 132, has_wgmma=True),
        Gpu(100, 228, 148, oldest_nvcc=(12, 8)),
        Gpu(103, 228, 148, oldest_nvcc=(12, 9)),
        Gpu(110, 228, 20, oldest_nvcc=(13, 0)),
        Gpu(120, 100, 170, oldest_nvcc=(12, 8)),
        Gpu(121, 100, 48, oldest_nvcc=(12, 9)),
    )
}
