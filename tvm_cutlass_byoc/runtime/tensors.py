"""Takes in the tensors of any library, and makes outputs of the caller's own kind."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names bfloat16 and float8_*)
import numpy as np
import tvm
import tvm_ffi

from ..errors import CutlassError

# Makes a tensor of a shape and dtype. Returns it, and the view of it that the session fills.
Allocate = Callable[[tuple[int, ...], str], tuple[Any, Any]]


def are_torch(values: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and {torch.Tensor}.issuperset(map(type, values))


def as_tensor(name: str, value: Any) -> Any:
    """What the session can read: any tensor on a GPU, or a dense one on the host."""
    if _is_torch(value) and value.layout == sys.modules["torch"].strided:
        return value if value.is_cuda else value.contiguous()
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            tensor = tvm_ffi.from_dlpack(value)
            if not _on_host(tensor) or tensor.is_contiguous():
                return tensor
            value = np.from_dlpack(value)
        array = np.asarray(value)
        if array.dtype.kind in "OSUMmc" or array.dtype.fields:
            raise TypeError(f"it holds {array.dtype}")
        return tvm.runtime.tensor(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise CutlassError(
            f"Input {name} is a {type(value).__name__}, not a tensor of numbers ({error}). "
            "Pass a NumPy array, a PyTorch tensor or any other DLPack tensor."
        ) from error


def allocator_for(tensors: Sequence[Any], device: tvm.runtime.Device) -> Allocate:
    """The outputs are on the GPU if an input is, and are PyTorch's if that input is."""
    on_gpu = [tensor for tensor in tensors if not _on_host(tensor)]
    example: Any = next(filter(_is_torch, on_gpu or tensors), None)

    def from_torch(shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        torch = sys.modules["torch"]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=example.device)
        return tensor, tensor

    def from_tvm(shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        tensor = tvm.runtime.empty(shape, dtype, device)
        return tensor, tensor

    def from_numpy(shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        array = np.empty(shape, dtype)
        return array, array.reshape(-1).view(np.uint8)

    return from_torch if example is not None else from_tvm if on_gpu else from_numpy


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _on_host(tensor: Any) -> bool:
    return tensor.is_cpu if _is_torch(tensor) else tensor.device.type == "cpu"
