"""Takes in the tensors of any library, and makes outputs of the caller's own kind.

A call runs on one stream. DLPack has each producer make that stream wait for its tensor, but has
no way to say when the tensor may be written again. So where a GPU input's own stream is not the
call's, the call ends by waiting for the GPU.
"""

import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names bfloat16 and float8_*)
import numpy as np
import tvm
import tvm_ffi

from ..errors import CutlassError
from .context import synchronize
from .manifest import TensorSpec

_CPU, _CUDA, _MANAGED = 1, 2, 13  # Values of DLDeviceType.
_LEGACY_STREAM, _NO_ORDER = 1, -1  # As `__dlpack__` spells them.
_EXPORTED = frozenset(map(np.dtype, ("int32", "int64", "float16", "float32")))
_REFUSALS = (TypeError, ValueError, BufferError, RuntimeError)


class Caller:
    """How one library's outputs are made. This base is for TVM's tensors on the GPU."""

    def __init__(self, example: Any, device: tvm.runtime.Device, must_wait: bool) -> None:
        self._example, self._device, self._must_wait = example, device, must_wait

    @property
    def is_queued(self) -> bool:
        """Whether the call returns before the GPU has written its outputs."""
        return not self._must_wait and _device_type(self._example) != _CPU

    def stream(self) -> int:
        return tvm_ffi.get_raw_stream(self._device)

    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        """A new output, and the view of it that the session fills."""
        device = tvm.cpu() if _device_type(self._example) == _CPU else self._device
        tensor = tvm.runtime.empty(shape, dtype, device)
        return tensor, tensor

    def finish(self, outputs: Sequence[Any]) -> Sequence[Any]:
        if self._must_wait:
            synchronize(self.stream())
        return outputs


class _NumPy(Caller):
    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        array = np.empty(shape, dtype)
        return array, array.reshape(-1).view(np.uint8)


class _PyTorch(Caller):
    def stream(self) -> int:
        if not self._example.is_cuda:
            return super().stream()
        # This is what tvm-ffi asks. The public way takes several microseconds.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(self._device.index)

    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        torch = sys.modules["torch"]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._example.device)
        return tensor, tensor


class _CuPy(Caller):
    def stream(self) -> int:
        return sys.modules["cupy"].cuda.get_current_stream().ptr

    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        array = sys.modules["cupy"].empty(shape, dtype)
        return array, tvm_ffi.from_dlpack(array.__dlpack__(stream=_NO_ORDER))


class _AnyLibrary(Caller):
    """Such as JAX. It imports TVM's tensors once they are complete."""

    def finish(self, outputs: Sequence[Any]) -> Sequence[Any]:
        return [self._imported(tensor) for tensor in super().finish(outputs)]

    def _imported(self, tensor: Any) -> Any:
        try:
            imported = _importer_of(self._example)(tensor)
        except _REFUSALS:  # The library lacks this dtype.
            return tensor
        return tensor if _lost_values(tensor, imported) else imported


def _lost_values(tensor: Any, imported: Any) -> bool:
    """JAX narrows 64-bit types by default, which wraps an integer and overflows a float."""
    dtype = getattr(imported, "dtype", None)
    if tensor.dtype.bits != 64 or not isinstance(dtype, np.dtype) or dtype.itemsize == 8:
        return False
    values = tensor.numpy()
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return bool((np.isfinite(values) & ((values < limits.min) | (values > limits.max))).any())


def caller_of(
    values: Sequence[Any], device: tvm.runtime.Device, outputs: Sequence[TensorSpec]
) -> Caller:
    """The outputs are on the GPU if an input is, and are of that input's kind, PyTorch's first."""
    if {np.ndarray}.issuperset(map(type, values)):
        return _NumPy(None, device, False)
    on_gpu = [value for value in values if _device_type(value) != _CPU]
    deciding = on_gpu or values

    def has_other_than(kind: type) -> bool:
        return not all(isinstance(value, kind) for value in on_gpu)

    if (example := next(filter(_is_torch, deciding), None)) is not None:
        return _PyTorch(example, device, has_other_than(sys.modules["torch"].Tensor))
    example = next(filter(_importer_of, deciding), None)
    if example is None and not on_gpu:
        return _NumPy(None, device, False)
    if example is None:
        return Caller(on_gpu[0], device, has_other_than(tvm_ffi.Tensor))
    cupy = sys.modules.get("cupy")
    is_cupy = cupy is not None and isinstance(example, cupy.ndarray)
    if is_cupy and all(np.dtype(spec.dtype).isbuiltin == 1 for spec in outputs):
        return _CuPy(example, device, has_other_than(sys.modules["cupy"].ndarray))
    return _AnyLibrary(example, device, bool(on_gpu))


def are_torch(values: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and {torch.Tensor}.issuperset(map(type, values))


def as_tensor(name: str, value: Any, stream: int) -> Any:
    """What the session can read on `stream`: any tensor on a GPU, or a dense one on the host."""
    if _is_torch(value) and value.layout == sys.modules["torch"].strided:
        return value if value.is_cuda else value.contiguous()
    try:
        if type(value) is np.ndarray and value.flags.carray and value.dtype in _EXPORTED:
            return tvm_ffi.from_dlpack(value)  # It needs no copy.
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            tensor = _import(value, stream)
            if _device_type(tensor) != _CPU or tensor.is_contiguous():
                return tensor
            value = np.from_dlpack(value)
        array = np.asarray(value)
        if array.dtype.kind in "OSUMmc" or array.dtype.fields:
            raise TypeError(f"it holds {array.dtype}")
        return tvm.runtime.tensor(array.astype(array.dtype.newbyteorder("="), copy=False))
    except _REFUSALS as error:
        raise CutlassError(
            f"Input {name} is a {type(value).__name__}, not a tensor of numbers ({error}). "
            "Pass a NumPy array, a PyTorch tensor or any other DLPack tensor."
        ) from error


def zeros_like(name: str, value: Any) -> Any:
    """Zeros that change neither the kind of a call's outputs nor its way to the GPU."""
    if _is_torch(value):
        return value.new_zeros(value.shape)
    return np.zeros((value if hasattr(value, "shape") else as_tensor(name, value, 0)).shape, "?")


def _import(value: Any, stream: int) -> tvm_ffi.Tensor:
    if _device_type(value) not in (_CUDA, _MANAGED):
        return tvm_ffi.from_dlpack(value)
    if isinstance(value, tvm_ffi.Tensor):  # Its `__dlpack__` ignores the stream.
        tensor, ready_on = value, tvm_ffi.get_raw_stream(value.device)
    else:
        try:
            return tvm_ffi.from_dlpack(value.__dlpack__(stream=stream or _LEGACY_STREAM))
        except _REFUSALS:  # A producer that takes no stream must assume the default one.
            tensor, ready_on = tvm_ffi.from_dlpack(value), 0
    if ready_on != stream:
        synchronize(ready_on)
    return tensor


def _importer_of(value: Any) -> Any:
    """The `from_dlpack` of the value's library, unless that is NumPy or TVM."""
    if isinstance(value, np.ndarray | tvm_ffi.Tensor) or not hasattr(value, "__dlpack__"):
        return None
    if hasattr(value, "__array_namespace__"):
        library = value.__array_namespace__()
    else:
        library = sys.modules.get(type(value).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", None)


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _device_type(value: Any) -> int:
    if _is_torch(value):
        return _CUDA if value.is_cuda else _CPU
    try:
        return int(value.__dlpack_device__()[0]) if hasattr(value, "__dlpack_device__") else _CPU
    except _REFUSALS:  # `as_tensor` names the fault.
        return _CPU
