"""Attention on random data, against float64."""

import numpy as np
import pytest
from scipy import special
from tvm import relax, tirx
from tvm.relax import op

from tests.support.models import kernels_of, run_llvm
from tvm_cutlass_byoc import explain, partition_for_cutlass
from zoo.programs import assert_close, program, random_array, workloads_of

# The dtype, queries, keys, heads of the keys, head size, shape of the bias, and causal corner.
CASES = [
    ("float16", 128, 128, 4, 64, (2, 1, 1, 128), None),
    ("float16", 197, 197, 4, 64, None, None),
    ("float16", 43, 43, 4, 32, (2, 4, 43, 43), None),
    ("float16", 300, 300, 2, 128, None, "TopLeft"),
    ("bfloat16", 70, 333, 1, 80, (2, 1, 1, 333), "BottomRight"),
    ("float16", 1, 65, 4, 26, None, None),
    ("float16", 90, 90, 4, 256, None, None),
    ("float16", 70, 90, 2, 512, (2, 1, 1, 90), "BottomRight"),
    ("float32", 70, 50, 4, 64, (1, 4, 70, 50), None),
    ("float32", 70, 50, 2, 256, None, "TopLeft"),
]


@pytest.mark.parametrize(("dtype", "queries", "keys", "groups", "head", "bias", "corner"), CASES)
def test_attention(offload, dtype, queries, keys, groups, head, bias, corner):
    shapes = [(2, queries, 4, head), *[(2, keys, groups, head)] * 2, *([bias] if bias else [])]
    random = np.random.default_rng(0)
    arrays = [random_array(random, shape, dtype) for shape in shapes]
    q, k, v = (np.repeat(x, 4 // x.shape[2], axis=2).swapaxes(1, 2) for x in arrays[:3])
    scores = q @ k.swapaxes(2, 3) * head**-0.5 + sum(arrays[3:])
    if corner:
        shift = keys - queries if corner == "BottomRight" else 0
        scores = np.where(np.tri(queries, keys, shift), scores, -np.inf)
    mod = program(lambda *x: op.nn.attention(*x, causal_mask=corner), *shapes, dtype=dtype)
    assert_close(offload(mod)(*arrays), (special.softmax(scores, -1) @ v).swapaxes(1, 2), dtype)


def test_a_tree_of_scalars_is_attentions_epilogue(offload):
    def body(*operands):
        scaled = op.multiply(op.nn.attention(*operands), relax.const(8, "float16"))
        return op.clip(scaled, -1, 2)

    random, shapes = np.random.default_rng(0), [(2, 70, 4, 64)] * 3
    arrays = [random_array(random, shape, "float16") for shape in shapes]
    q, k, v = (x.swapaxes(1, 2) for x in arrays)
    expected = (special.softmax(q @ k.swapaxes(2, 3) / 8, -1) @ v).swapaxes(1, 2)
    mod = program(body, *shapes)
    assert len(kernels_of(mod, {})) == 1
    assert_close(offload(mod)(*arrays), np.clip(8 * expected, -1, 2), "float16")


def causal(q, k, v, window=None):
    """Over [tokens, heads, depth], with the diagonal on the right."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    lag = np.arange(len(q))[:, None] + len(k) - len(q) - np.arange(len(k))
    scores = np.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
    scores = np.where((lag >= 0) & (lag < (window or np.inf)), scores, -np.inf)
    return np.einsum("hqk,khd->qhd", special.softmax(scores, -1), v)


def windowed(size, corner="BottomRight"):
    attributes = {"causal_mask": corner, "window_size": tirx.IntImm("int32", size)}
    return lambda *operands: op.nn.attention(*operands, **attributes)


@pytest.mark.parametrize("size", [1, 8, 100])
def test_a_window_holds_the_query_and_the_keys_before_it(offload, size):
    random, shapes = np.random.default_rng(0), [(1, 150, 2, 8)] * 3
    arrays = [random_array(random, shape, "float16") for shape in shapes]
    mod, expected = program(windowed(size), *shapes), causal(*(x[0] for x in arrays), size)[None]
    assert_close(offload(mod)(*arrays), expected, "float16")
    assert_close(
        run_llvm(mod, dict(zip(("x0", "x1", "x2"), arrays, strict=True)))[0], expected, "float16"
    )


@pytest.mark.parametrize(("queries", "corner"), [(4, "BottomRight"), (9, None)])
def test_a_window_with_no_settled_meaning_is_declined(queries, corner):
    mod = program(windowed(3, corner), (1, queries, 2, 8), *[(1, 9, 2, 8)] * 2)
    assert "a window needs" in explain(partition_for_cutlass(mod)).declined[0]


@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [([5, 3, 8], None, None), ([130, 0, 64, 1, 200], None, 8), ([1, 70, 2], [90, 70, 150], None)],
)
def test_sequences_of_several_lengths_attend_to_themselves(offload, queries, keys, window):
    starts = [np.cumsum([0, *lengths]) for lengths in (queries, keys or queries)]

    def body(q, k, v, query_starts, key_starts):
        longest, size = relax.const(200, "int32"), window and tirx.IntImm("int32", window)
        own = key_starts if keys else query_starts
        return op.nn.attention_var_len(
            q, k, v, query_starts, longest, own, longest, None, "BottomRight", size
        )

    shapes = (1, "queries", 4, 32), *[(1, "keys", 2, 32)] * 2, *[("ends", "int32")] * 2
    random = np.random.default_rng(0)
    q = random_array(random, (starts[0][-1], 4, 32), "float16")
    k, v = random_array(random, (2, starts[1][-1], 2, 32), "float16")
    parts = zip(*map(np.split, (q, k, v), (starts[n][1:-1] for n in (0, 1, 1))), strict=True)
    expected = np.concatenate([causal(*part, window) for part in parts if len(part[0])])
    found = offload(program(body, *shapes))(q[None], k[None], v[None], *starts)
    assert_close(found[0], expected, "float16")


def test_a_wide_head_gives_zeros_where_it_sees_no_key(offload):
    shapes = [("batch", "seq", 1, 264)] * 3 + [("batch", 1, 1, "seq")]
    run = offload(program(op.nn.attention, *shapes, bounds={"batch": (0, 2), "seq": (1, 40)}))
    x, bias = np.ones((2, 33, 1, 264)), np.zeros((2, 1, 1, 33))
    bias[1] = -np.inf
    assert_close(run(x, x, x, bias), x * np.array([1, 0])[:, None, None, None], "float16")
    assert run(x[:0], x[:0], x[:0], bias[:0]).shape == (0, 33, 1, 264)


def test_a_bias_of_rows_and_columns_is_never_built(offload):
    def body(q, k, v, by_row, by_column):
        rows, columns = (
            op.matmul(op.permute_dims(q, (0, 2, 1, 3)), x) for x in (by_row, by_column)
        )
        bias = op.expand_dims(rows, 4) + op.expand_dims(columns, 3)
        return op.nn.attention(q, k, v, op.reshape(bias, (q.ty.shape[0], 4, 70, 5 * 13)))

    shapes = [(70, 4, 40), (65, 2, 40), (65, 2, 40)]
    mod = program(
        body, *(("batch", *x) for x in shapes), (40, 5), (40, 13), bounds={"batch": (0, 2)}
    )
    assert [w.head_sizes for w in workloads_of(mod) if "attention" in w.label] == [(64, 40)]
    random = np.random.default_rng(0)
    arrays = [random_array(random, (2, *shape), "float16") for shape in shapes]
    tables = [random_array(random, (40, count), "float16", 0.1) for count in (5, 13)]
    q, k, v = (np.repeat(x, 4 // x.shape[2], axis=2).swapaxes(1, 2) for x in arrays)
    bias = ((q @ tables[0])[..., None] + (q @ tables[1])[..., None, :]).reshape(2, 4, 70, 65)
    weights = special.softmax(q @ k.swapaxes(2, 3) * 40**-0.5 + bias, -1)
    run = offload(mod)
    assert_close(run(*arrays, *tables), (weights @ v).swapaxes(1, 2), "float16")
    assert run(*(x[:0] for x in arrays), *tables).shape == (0, 70, 4, 40)


def test_a_factor_for_each_head_fuses(offload):
    factors = np.array([0.5, -2, 0])[:, None, None]

    def body(q, k, v):
        scores = op.matmul(q, op.permute_dims(k, (0, 1, 3, 2))) * relax.const(factors, "float16")
        return op.matmul(op.nn.softmax(scores), v)

    mod, random = program(body, *[(2, 3, 49, 32)] * 3), np.random.default_rng(0)
    assert [w.label for w in workloads_of(mod) if w.flops] == ["attention"]
    q, k, v = (random_array(random, (2, 3, 49, 32), "float16", 0.5) for _ in range(3))
    expected = special.softmax(q @ k.swapaxes(2, 3) * factors, -1) @ v
    assert_close(offload(mod)(q, k, v), expected, "float16")
