"""A library that narrows 64-bit types, as JAX does, is never given a value that it would spoil."""

import types

import numpy as np
import pytest
import tvm

from tvm_cutlass_byoc.runtime import tensors


class Narrowing:
    """An array on the host, whose library imports every tensor in 32 bits."""

    def __dlpack__(self, **options):
        return np.zeros(1).__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0

    def __array_namespace__(self):
        def from_dlpack(tensor):
            with np.errstate(over="ignore"):
                return tensor.numpy().astype(str(tensor.dtype).replace("64", "32"))

        return types.SimpleNamespace(from_dlpack=from_dlpack)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, -(2**31)], "int32"),
        ([1, 2**31], "int64"),
        ([0.5, -np.inf], "float32"),
        ([0.5, 1e300], "float64"),
    ],
)
def test_an_output_is_narrowed_only_if_its_values_fit(values, dtype):
    caller = tensors.caller_of([Narrowing()], tvm.cpu(), ())
    (output,) = caller.finish([tvm.runtime.tensor(np.array(values))])
    assert (np.from_dlpack(output).tolist(), str(output.dtype)) == (values, dtype)
