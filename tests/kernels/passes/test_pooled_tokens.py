"""Where one token is pooled, the layers after the last attention compute that token alone."""

import numpy as np
import pytest
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.workloads import Gemm
from zoo.programs import program


def rows_of_dense_layers(mod, params, sizes):
    parts = (p for w in models.workloads_in(mod, params) for p in w.parts or [w])
    return [p.m.at(p.signature.values(sizes)) for p in parts if isinstance(p, Gemm)]


def test_a_classifier_computes_one_token_of_its_last_layer(serve):
    model = models.tiny_model("bert-classifier")
    module = from_huggingface(model, (1, 8), (1, 40))
    assert rows_of_dense_layers(*module, {"batch": 3, "seq": 20}) == [60] * 5 + [3] * 5
    requests = [models.sample_inputs(model, *size) for size in ((1, 1), (6, 40), (5, 17))]
    ours, theirs = models.errors_beside_torch(serve(*module), model, requests)["logits"]
    assert ours < 1.5 * theirs


@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        (lambda y: op.strided_slice(y, [1], [5], [6]), 3),
        (lambda y: op.strided_slice(y, [0], [2], [3]), 90),
        (lambda y: op.strided_slice(y, [1], [5], [7]), 270),
        (lambda y: op.strided_slice(y, [2], [5], [6]), 270),
        (lambda y: op.strided_slice(y, [1], [5], [6]) + op.max(y), 270),
        (lambda y: op.strided_slice(op.nn.softmax(y, 1), [1], [5], [6]), 270),
    ],
    ids=["a token", "a sequence", "two tokens", "a column", "another reader", "mixed tokens"],
)
def test_only_rows_that_nothing_else_reads_are_skipped(ending, rows):
    def body(x, by_token, weight):
        return ending(op.linear(x, weight) * by_token + x)

    shapes = (3, 90, 16), (90, 1), (16, 16)
    mod, random = program(body, *shapes, num_input=1), np.random.default_rng(0)
    values = {f"x{n}": random.random(shape).astype("float16") for n, shape in enumerate(shapes)}
    params = {name: values[name] for name in ("x1", "x2")}
    (gemm,) = models.workloads_in(mod, params)
    assert (gemm.batch * gemm.m).coefficient == rows
    found = models.serve_on_cpu(mod, params)(x0=values["x0"])[0]
    assert models.relative_error(found, models.run_llvm(mod, values)[0]) < 5e-3
