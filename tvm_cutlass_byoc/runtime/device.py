"""Asks the driver about GPUs, and loads TVM's CUDA runtime. Needs no compiler."""

import ctypes
import functools
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import CutlassError
from ..gpus import GPUS, Card

OLDEST_DRIVER = (13, 0)
CUDART = "libcudart.so.13"


@dataclass(frozen=True)
class GpuInfo:
    name: str
    sm: int
    multiprocessors: int
    speeds: Card | None = None  # None where this release does not know its kind.


@functools.cache
def driver() -> Any:
    """NVIDIA's bindings of its driver, or None if no driver is installed."""
    from cuda.bindings import driver

    try:
        driver.cuDriverGetVersion()
    except RuntimeError:
        return None
    return driver


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA release that the driver can run."""
    error, version = driver().cuDriverGetVersion() if driver() else (True, 0)
    return None if error else (version // 1000, version % 1000 // 10)


def gpu_info(index: int = 0) -> GpuInfo | None:
    """What GPU `index` is, or None if there is none. Creates no CUDA context."""
    if (cuda := driver()) is None or cuda.cuInit(0)[0] or cuda.cuDeviceGet(index)[0]:
        return None
    device = cuda.cuDeviceGet(index)[1]

    def attribute(name: str) -> int:
        kind = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(cuda.cuDeviceGetAttribute(kind, device)[1])

    name = cuda.cuDeviceGetName(256, device)[1].partition(b"\0")[0].decode()
    sm = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    speeds = None
    if sm in GPUS:
        # Memory moves its bus's width on both edges of a clock, which some GPUs do not report.
        moved = 2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8
        bandwidth = moved // max(attribute("CLOCK_RATE"), 1) or GPUS[sm].card.bandwidth
        speeds = Card(GPUS[sm].rate_of(name), bandwidth, max(attribute("L2_CACHE_SIZE") >> 20, 1))
    return GpuInfo(name, sm, attribute("MULTIPROCESSOR_COUNT"), speeds)


def require_gpu(index: int, built_for: int | None = None, nvcc: tuple[int, ...] = ()) -> GpuInfo:
    """GPU `index`, if it is there and can run a library that was built for that sm by that nvcc."""
    if (gpu := gpu_info(index)) is None:
        cause = "no NVIDIA driver is installed" if driver() is None else "the driver finds none"
        raise CutlassError(
            f"This needs an NVIDIA GPU (cuda:{index}), but {cause}. Run it on a machine with one, "
            "and check nvidia-smi and CUDA_VISIBLE_DEVICES there. Compiling needs no GPU."
        )
    if (version := driver_version() or (0, 0)) < OLDEST_DRIVER:
        raise CutlassError(
            f"The NVIDIA driver supports CUDA {version[0]}.{version[1]}, and TVM's runtime needs "
            f"CUDA {OLDEST_DRIVER[0]}. Install driver 580 or newer."
        )
    if built_for is not None and not (built_for in GPUS and GPUS[built_for].runs_on(gpu.sm)):
        raise CutlassError(
            f"This model was built for sm_{built_for}, which {gpu.name} (sm_{gpu.sm}) cannot run. "
            f"Compile it again with sm={gpu.sm}."
        )
    # Machine code runs within its own generation. A later one needs the driver to compile the PTX.
    if built_for is not None and built_for // 10 != gpu.sm // 10 and nvcc > version:
        needed = ".".join(map(str, nvcc))
        raise CutlassError(
            f"This model was built for sm_{built_for} by nvcc {needed}, so {gpu.name} "
            f"(sm_{gpu.sm}) runs its PTX, and the driver reads only that of CUDA {version[0]}."
            f"{version[1]} or earlier. Compile it again with sm={gpu.sm}, or install a driver "
            f"for CUDA {needed}."
        )
    return gpu


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise a CutlassError in place of an out-of-memory error of TVM, PyTorch or CuPy."""
    if "out of memory" in str(error).lower():
        # PyTorch shares this library, and would blame the failure on its own next kernel.
        ctypes.CDLL(CUDART).cudaGetLastError()
        raise CutlassError(
            "The GPU is out of memory. Free some, or use a smaller batch or model."
        ) from error


def pip_cuda_roots() -> list[Path]:
    """The folders in which NVIDIA's wheels put CUDA 13."""
    spec = find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else None
    return [Path(folder) / "cu13" for folder in folders or ()]


def pip_cudart() -> Path | None:
    return next((path for root in pip_cuda_roots() for path in root.glob(f"lib/{CUDART}")), None)


@functools.cache
def load_tvm_cuda() -> None:
    """Load TVM's CUDA runtime, which TVM skips without its compiler or if it finds no libcudart."""
    import tvm

    runtime = Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so"
    try:
        try:
            ctypes.CDLL(CUDART)
        except OSError:
            ctypes.CDLL(str(pip_cudart() or f"/usr/local/cuda/lib64/{CUDART}"))
        ctypes.CDLL(str(runtime))
    except OSError as error:
        raise CutlassError(
            f"TVM's CUDA runtime does not load: {error}. It needs an NVIDIA driver and {CUDART}, "
            "which `pip install 'nvidia-cuda-runtime>=13,<14'` provides."
        ) from error
