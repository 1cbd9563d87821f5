"""Hands a program to TVM: the hook, the lowering of what TVM keeps, and the library."""

import tvm_ffi

from ..errors import CutlassError

# TVM calls back into this package, and turns an error of an unknown class into a RuntimeError.
tvm_ffi.register_error("CutlassError", CutlassError)
