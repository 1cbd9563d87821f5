"""The packed functions of a TVM that was built with CUTLASS, called as its users call them."""

import numpy as np
import pytest
import tvm
from tvm import relax

from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.backend import library, packed_functions, patches
from tvm_cutlass_byoc.runtime.device import gpu_info
from zoo.programs import Runner, assert_close, program, random_array

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
PAIRS = {"e5m2_e5m2": (E5M2, E5M2), "e5m2_e4m3": (E5M2, E4M3), "e4m3_e4m3": (E4M3, E4M3)}
WORKSPACE, ALPHA = np.zeros(4 << 20, "uint8"), np.float32([0.25])
DEPTH, WIDTH = 384, 200


def values(shape, dtype):
    return random_array(np.random.default_rng(shape), shape, dtype).astype(dtype)


def grouped(rows, x_dtype, weight_dtype, *alpha):
    """Each case gives its arguments, but for `out`, and what that must then hold."""
    x, weight = values((rows, DEPTH), x_dtype), values((4, WIDTH, DEPTH), weight_dtype)
    ends = np.int64([rows // 7, rows // 7, rows - 1, rows])
    chosen = weight[np.searchsorted(ends, np.arange(rows), "right")]
    product = np.einsum("mk,mnk->mn", x.astype(float), chosen.astype(float))
    return [x, weight, ends, WORKSPACE, *alpha], product * np.prod(alpha)


def plain(rows, x_dtype, weight_dtype):
    x, weight = values((2, rows, DEPTH), x_dtype), values((WIDTH, DEPTH), weight_dtype)
    return [x, weight, WORKSPACE, ALPHA], x.astype(float) @ weight.astype(float).T * ALPHA


def block_scaled(rows, *batch):
    a, b = values((3, rows, DEPTH), E4M3), values((*batch, WIDTH, DEPTH), E4M3)
    # Hopper keeps 14 bits of a block's sum, and a large scale magnifies the loss. Quarters fit.
    a, b = ((np.round(x.astype(float) * 4) / 4).astype(E4M3) for x in (a, b))
    scales_a, scales_b = values((3, rows, 3), "float32"), values((*batch, 2, 3), "float32")
    expected = np.zeros((3, rows, WIDTH))
    for block, k in enumerate(np.split(np.arange(DEPTH), 3)):
        part = a[..., k].astype(float) @ b[..., k].astype(float).swapaxes(-1, -2)
        by_column = scales_b[..., None, np.arange(WIDTH) // 128, block]
        expected += part * scales_a[..., [block]] * by_column
    stored = np.moveaxis(scales_a, -1, len(batch))
    return [a, b, stored, scales_b, WORKSPACE, 128, 128], expected


# Each function's name, its result's type, its case and the case's settings.
CALLS = [
    *(("group_gemm", t, grouped, (t, t)) for t in ("float16", "bfloat16")),
    *((f"group_gemm_{n}_fp16", "float16", grouped, (*pair, ALPHA)) for n, pair in PAIRS.items()),
    *((f"gemm_{name}_fp16", "float16", plain, pair) for name, pair in PAIRS.items()),
    ("groupwise_scaled_gemm_e4m3fn_e4m3fn", "bfloat16", block_scaled, ()),
    ("groupwise_scaled_bmm_e4m3fn_e4m3fn", "float16", block_scaled, (3,)),
]
each_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call[0]}-{call[1]}")


def called(name, arguments, shape, dtype, device):
    arguments = [*arguments, np.full(shape, np.nan, dtype)]
    tensors = [
        tvm.runtime.tensor(x.copy(), device) if hasattr(x, "shape") else x for x in arguments
    ]
    tvm.get_global_func(f"cutlass.{name}")(*tensors)
    return tensors[-1].numpy().astype(float)


def module_of(calls):
    """`main` has the tensors of each call in turn, with any number of rows."""
    cases = [(name, dtype, *case(50, *settings)) for name, dtype, case, settings in calls]

    def dynamic(array):
        return tuple("rows" if size == 50 else size for size in array.shape)

    def body(*tensors):
        given, rows = (
            iter(tensors),
            next(n for n in tensors[0].ty.shape.values if hasattr(n, "name")),
        )
        return tuple(
            relax.call_dps_packed(
                f"cutlass.{name}",
                [
                    next(given) if hasattr(x, "shape") else tvm.tirx.IntImm("int64", x)
                    for x in arguments
                ],
                relax.TensorType([rows if n == "rows" else n for n in dynamic(expected)], dtype),
            )
            for name, dtype, arguments, expected in cases
        )

    arrays = (x for _, _, arguments, _ in cases for x in arguments if hasattr(x, "shape"))
    return program(body, *((*dynamic(x), str(x.dtype)) for x in arrays))


def test_all_nine_are_registered():
    names = {f"cutlass.{name}" for name, *_ in CALLS}
    assert names == set(patches.PACKED_FUNCTIONS) == set(packed_functions.FUNCTIONS)
    assert len(names) == 9


@each_call
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_direct_call_takes_any_number_of_rows(call, device):
    name, dtype, case, settings = call
    for rows in (300, 1, 17):
        arguments, expected = case(rows, *settings)
        assert_close(
            called(name, arguments, expected.shape, dtype, tvm.device(device)), expected, dtype
        )


@pytest.mark.gpu
@pytest.mark.parametrize("sm", [None, 80, 89])
def test_linked_functions_give_the_same(sm):
    mod = module_of(CALLS)
    built = tvm.runtime.Executable(library.build_executable(mod, sm or gpu_info().sm).mod)
    run = Runner(mod, built.jit(), tvm.cuda())
    for rows in (300, 1):
        cases = [case(rows, *settings) for _, _, case, settings in CALLS]
        results = run(*(x for arguments, _ in cases for x in arguments if hasattr(x, "shape")))
        for found, (_, expected), call in zip(results, cases, CALLS, strict=True):
            assert_close(found, expected, call[1])


def changed(case, place, value):
    arguments, expected = case
    return [*arguments[:place], value, *arguments[place + 1 :]], expected


HALF, SCALED = grouped(9, "float16", "float16"), block_scaled(9)
SCALED_NAME = "groupwise_scaled_gemm_e4m3fn_e4m3fn"
MISTAKES = {
    r"takes \(x, weight, indptr, workspace, out\), not 4": ("group_gemm", (HALF[0][:3], HALF[1])),
    "indptr is int32; it must be int64": ("group_gemm", changed(HALF, 2, np.int32([1, 2, 3, 9]))),
    "where weight has 4 in place of its 5": ("group_gemm", changed(HALF, 2, np.arange(5))),
    "where x has 8 in place of its 9": ("group_gemm", changed(HALF, 0, HALF[0][0][:8])),
    r"must be \(groups, n, k\)": ("group_gemm", changed(HALF, 1, HALF[0][1][0])),
    "must have one dtype": ("group_gemm", grouped(9, "float16", "bfloat16")),
    "x must be a tensor": ("group_gemm", changed(HALF, 0, None)),
    "alpha must hold one": ("gemm_e4m3_e4m3_fp16", changed(plain(9, E4M3, E4M3), 3, ALPHA[:0])),
    "block_size_0 is 64; it must be 128": (SCALED_NAME, changed(SCALED, 5, 64)),
    r"must end in the shape \(2, 3\)": (SCALED_NAME, changed(SCALED, 3, SCALED[0][3][:1])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    name, (arguments, expected) = MISTAKES[message]
    with pytest.raises(CutlassError, match=f"cutlass.{name}: .*{message}"):
        called(name, arguments, expected.shape, "float16", tvm.cpu())
