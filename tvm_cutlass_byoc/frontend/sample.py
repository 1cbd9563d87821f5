"""One small call of a model's real source, which travels with the module to the check."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi

from ..graph import relax_ir

Arrays = Mapping[str, np.ndarray]

_ATTRIBUTE = "source_sample"
_KEPT_ELEMENTS = 1 << 20  # The most that a sample keeps of one output.
MAX_ELEMENTS = 1 << 28  # The largest tensor that a model may have for a CPU to run it.


@dataclass(frozen=True)
class Sample:
    engine: str  # What computed the outputs, for people.
    inputs: Arrays
    # An output may be the leading corner of the model's, such as the first rows of its batch.
    outputs: Sequence[np.ndarray]
    is_converted: bool = False  # The module computes in another type than the model was saved in.


def attach(mod: tvm.IRModule, params: Arrays, sample: Sample | None) -> tvm.IRModule:
    if sample is None:
        return mod
    fields = {
        "engine": sample.engine,
        "inputs": {name: _tensor(array) for name, array in sample.inputs.items()},
        "outputs": [_tensor(_corner(array)) for array in sample.outputs],
        "is_converted": sample.is_converted,
        "fingerprint": _fingerprint(mod, params),
    }
    return mod.with_attr(_ATTRIBUTE, fields)


def attached(mod: tvm.IRModule, params: Arrays) -> Sample | None:
    """None unless a frontend attached one, and the module and its weights are still those."""
    fields = mod.get_attr(_ATTRIBUTE)
    if fields is None or fields["fingerprint"] != _fingerprint(mod, params):
        return None
    inputs = {str(name): tensor.numpy() for name, tensor in fields["inputs"].items()}
    outputs = [tensor.numpy() for tensor in fields["outputs"]]
    return Sample(str(fields["engine"]), inputs, outputs, bool(fields["is_converted"]))


def without_sample(mod: tvm.IRModule) -> tvm.IRModule:
    return mod.clone().without_attr(_ATTRIBUTE)


def fits_a_cpu(mod: tvm.IRModule) -> bool:
    """Whether no tensor of `main` outgrows both MAX_ELEMENTS and every weight, by static sizes."""
    main = mod["main"]
    tensors = (*main.params, *(binding.var for binding in relax_ir.bindings(main.body)))
    limit = max([MAX_ELEMENTS, *map(_static_size, relax_ir.weights(main))])
    return all(_static_size(var) <= limit for var in tensors)


def _static_size(var: tvm.relax.Var) -> int:
    sizes = relax_ir.dimensions(var) or ()
    return math.prod(int(size) for size in sizes if isinstance(size, tvm.tirx.IntImm))


def _corner(array: np.ndarray) -> np.ndarray:
    while array.size > _KEPT_ELEMENTS:
        axis = int(np.argmax(array.shape))
        array = np.array_split(array, 2, axis)[0]
    return array


def _tensor(array: np.ndarray) -> tvm_ffi.Tensor:
    return tvm.runtime.tensor(np.asarray(array, order="C"))


def _fingerprint(mod: tvm.IRModule, params: Arrays) -> str:
    checksum = 0
    for name in sorted(params):
        checksum = zlib.crc32(np.ravel(params[name]).view(np.uint8).data, checksum)
    return f"{tvm_ffi.structural_hash(mod['main'])}-{checksum}"
