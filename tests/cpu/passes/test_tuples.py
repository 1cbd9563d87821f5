"""Relax's concat takes any tuple, such as a split or an input, and not only one written out."""

import numpy as np
from tvm import relax
from tvm.relax import op

from tests.support import models
from zoo.programs import program, workloads_of


def test_a_concat_of_a_split_image_keeps_its_values():
    random = np.random.default_rng(0)
    weight = relax.const(random.standard_normal((8, 8, 3, 3)), "float32")

    def stacked_channels(x):
        return op.concat(op.split(op.nn.conv2d(x, weight), 2, axis=1), axis=2)

    values = {"x0": random.standard_normal((1, 8, 6, 6)).astype("float32")}
    mod = program(stacked_channels, values["x0"].shape, dtype="float32")
    (found,), (expected,) = models.serve_on_cpu(mod, {})(**values), models.run_llvm(mod, values)
    assert models.relative_error(found, expected) < 1e-5


def test_attention_over_a_concat_of_an_input_is_offloaded():
    half = relax.TensorType((2, 4, 1, 16), "float16")
    halves, builder = relax.Var("halves", relax.TupleType([half, half])), relax.BlockBuilder()
    with builder.function("main", [halves]):
        with builder.dataflow():
            tokens = builder.emit(op.concat(halves, axis=1))
            output = builder.emit_output(op.nn.attention(tokens, tokens, tokens))
        builder.emit_func_output(output)
    assert "attention" in [each.label for each in workloads_of(builder.get())]
