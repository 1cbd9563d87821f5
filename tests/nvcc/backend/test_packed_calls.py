"""A module that calls TVM's packed functions carries their kernels."""

import pytest
import tvm

from tests.kernels.backend import test_packed_functions as cases
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.backend import packed_calls
from tvm_cutlass_byoc.backend.library import cuda_target
from tvm_cutlass_byoc.backend.packed_functions import Tensor, read_call


@pytest.mark.parametrize("sm", [89, 90])
def test_tvms_own_compile_links_them_in(sm, tmp_path):
    executable = tvm.compile(cases.module_of(cases.CALLS[-1:]), cuda_target(sm))
    text = executable.as_text()
    assert "cutlass.groupwise" not in text
    symbol = text[text.index("cutlass_packed_") :][:27]
    executable.export_library(tmp_path / "model.so")
    assert tvm.runtime.load_module(tmp_path / "model.so").implements_function(symbol, True)


def test_a_mistake_is_named_as_the_module_is_built():
    mod = cases.module_of([("group_gemm", "float32", *cases.CALLS[0][2:])])
    with pytest.raises(CutlassError, match="out is float32; it must be float16 or bfloat16"):
        tvm.compile(mod, cuda_target(90))


def test_the_kernels_of_a_direct_call_load_and_check_their_tensors():
    arguments, expected = cases.grouped(9, "float16", "float16")
    arrays = [*arguments, expected.astype("float16")]
    workload, places = read_call(
        "cutlass.group_gemm", [Tensor(x.shape, str(x.dtype)) for x in arrays]
    )
    with pytest.raises(ValueError, match="argument 0 is not on the GPU"):
        packed_calls._compiled(workload, 90)(*(tvm.runtime.tensor(arrays[n]) for n in places))
