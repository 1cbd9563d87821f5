import numpy as np

from tests.support import models
from tvm_cutlass_byoc.backend.calls import with_external_calls
from tvm_cutlass_byoc.backend.cpu import on_cpu
from tvm_cutlass_byoc.backend.preparing import with_shared_preparation
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.graph import relax_ir


def test_equal_layers_share_a_function_and_keep_their_own_weights():
    mod, params = from_huggingface(models.tiny_model(layers=3), 2, 8)
    program = models.compiled(mod, params)
    plain = with_external_calls(program)
    shared = plain._replace(mod=with_shared_preparation(plain.mod))

    def work(lowered):
        functions = (f for name, f in relax_ir.functions(lowered.mod) if name.name_hint != "main")
        return sum(len(list(relax_ir.bindings(function.body))) for function in functions)

    assert work(shared) < 0.6 * work(plain)
    ids = np.arange(16).reshape(2, 8)
    inputs = {"input_ids": ids, "attention_mask": ids > 1, "token_type_ids": ids % 2}
    expected, found = (on_cpu(program, params, each)(**inputs) for each in (plain, shared))
    np.testing.assert_array_equal(found[0], expected[0])
