"""An op of our own is one row of the pattern table, and each can become plain Relax again."""

import numpy as np
import pytest
import tvm
from tvm.relax import op

from tests.kernels.passes import test_masks
from tests.support import models
from tvm_cutlass_byoc.backend.cpu import compile_quickly
from tvm_cutlass_byoc.backend.reference import serve_with_numpy
from tvm_cutlass_byoc.graph import rule
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.passes import Program
from tvm_cutlass_byoc.patterns import table
from tvm_cutlass_byoc.patterns.matmul import read_matmul
from tvm_cutlass_byoc.workloads import Declined
from zoo import programs


def refuse(*_):
    raise Declined("no kernel takes it")


@pytest.mark.parametrize(("read", "labels"), [(read_matmul, ["dense_relu"]), (refuse, [])])
def test_a_new_op_needs_one_row(monkeypatch, read, labels):
    row = table.Pattern(read, expand=lambda graph, node: graph.call(op.matmul, *node.args))
    monkeypatch.setitem(table.PATTERNS, "product", row)
    mod = programs.program(lambda a, b: op.nn.relu(op.matmul(a, b)), (4, 8), (8, 8))
    program = Program(mod, Options(90))
    (graph,) = program.graphs()
    graph.apply([rule("matmul")(lambda g, n: g.own_op("product", n.args, (), n.expr.ty))])
    program.partition()
    assert [call.workload.label for call in program.calls()] == labels

    a, b = np.arange(32).reshape(4, 8) - 16, np.eye(8)
    run = programs.Runner(mod, compile_quickly(serve_with_numpy(program)), tvm.cpu())
    np.testing.assert_array_equal(run(a, b), np.maximum(a, 0))


@pytest.mark.parametrize("bias", test_masks.SHRUNK)
def test_masked_attention_expands_to_the_same_values(bias):
    layer, (mod, params) = test_masks.imported(bias, is_dynamic=False)
    program = models.compiled(mod, params, before="partition")
    (graph,) = program.graphs()
    assert "masked_attention" in {node.op for node in graph.nodes()}
    graph.apply(table.expansions())
    run = models.build_llvm(program.to_relax())
    test_masks.assert_right(lambda **inputs: run(params | inputs), layer, [test_masks.LONGEST])
