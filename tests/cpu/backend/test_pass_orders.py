"""`PartitionForCutlass` among TVM's passes gives the same values, or names an order that works."""

import json
import random

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op, transform
from tvm.relax.dpl import is_op, wildcard

from tests.support import models
from tvm_cutlass_byoc import CutlassError, explain, partition_for_cutlass, tune_cutlass_kernels
from tvm_cutlass_byoc.backend import reference
from tvm_cutlass_byoc.backend.cpu import compile_quickly
from tvm_cutlass_byoc.backend.partitions import CONFIG, partitions, workload_of
from tvm_cutlass_byoc.backend.widening import widen
from tvm_cutlass_byoc.graph.relax_ir import op_name
from tvm_cutlass_byoc.transform import PartitionForCutlass
from zoo.programs import program

WIDTH = 64
SHAPES = [(2, 8, WIDTH), *[(WIDTH, WIDTH)] * 3, (WIDTH,), (WIDTH,)]


def attention(x, *weights):
    q, k, v = (op.reshape(op.linear(x, w), (2, 8, 1, WIDTH)) for w in weights[:3])
    return op.reshape(op.nn.attention(q, k, v), SHAPES[0])


LAYERS = [
    attention,
    lambda x, a, b, c, g, s: op.linear(x, a, s) + x,
    lambda x, a, b, c, g, s: op.matmul(op.nn.layer_norm(x, g, s, -1), b),
    lambda x, a, b, c, g, s: op.linear(op.nn.silu(op.linear(x, a)) * op.linear(x, b), c),
    lambda x, a, b, c, g, s: op.nn.gelu(op.linear(op.nn.rms_norm(x, g), c + a)),
    lambda x, a, b, c, g, s: op.tanh(x),
]
PASSES = {
    "fold": transform.FoldConstant(),
    "mixed": transform.ToMixedPrecision(),
    "lift": transform.LiftTransformParams(),
    "transposes": transform.FuseTransposeMatmul(),
    "canonical": transform.CanonicalizeBindings(),
    "other": transform.FuseOpsByPattern([("other.tanh", is_op("relax.tanh")(wildcard()))]),
}


def run(mod, arrays):
    """Through `RunCodegen`, with a hook that serves each partition by its reference."""
    reference.register({name.name_hint: workload_of("", each) for name, each in partitions(mod)})
    hook = tvm_ffi.get_global_func("relax.ext.cutlass")
    tvm_ffi.register_global_func("relax.ext.cutlass", lambda *_: [], override=True)
    try:
        mod = transform.RunCodegen()(mod)
    finally:
        tvm_ffi.register_global_func("relax.ext.cutlass", hook, override=True)
    vm = relax.VirtualMachine(compile_quickly(widen(mod)), tvm.cpu())
    x, *weights = map(tvm.runtime.tensor, arrays)
    if "main_transform_params" in mod:
        weights = vm["main_transform_params"](weights) or ()
    return vm["main"](x, *weights).numpy()


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_under_random_orders(seed):
    choices, values = random.Random(seed), np.random.default_rng(seed)
    layers, dtype = choices.choices(LAYERS, k=3), choices.choice(["float16", "float32"])

    def body(x, *weights):
        for layer in layers:
            x = layer(x, *weights)
        return x

    mod = program(body, *SHAPES, dtype=dtype, num_input=1)
    arrays = [values.normal(0, 0.125 if len(s) == 2 else 1, s).astype(dtype) for s in SHAPES]
    expected, names = run(mod, arrays), choices.sample(sorted(PASSES), 4)
    passes, mode = [PASSES[name] for name in names], seed % 3
    is_bound = mode == 0 and "lift" not in names
    params = {"main": arrays[1:]} if is_bound else None
    ours = PartitionForCutlass(params, lift_weights=mode == 1 and "lift" not in names)
    passes.insert(choices.randrange(5), ours)
    result = tvm.transform.Sequential(passes)(mod)
    assert explain(result).offloaded
    assert models.relative_error(run(result, arrays[:1] if is_bound else arrays), expected) < 1e-2


@pytest.fixture
def tuned():
    def body(x, w):
        return op.nn.relu(op.linear(x, w))

    mod = partition_for_cutlass(program(body, (8, 64), (64, 64)))
    return tune_cutlass_kernels(mod, 90, tune=False)[0]


def test_a_changed_partition_is_read_again(tuned):
    ((name, function),) = partitions(tuned)
    assert CONFIG in function.attrs
    swap = (relax.Call, lambda x: op.tanh(*x.args) if op_name(x) == "nn.relu" else x)
    tuned[name] = relax.BlockBuilder().normalize(tvm_ffi.structural_map(function, swap))
    assert "dense_tanh" in explain(tuned).offloaded[0]


def test_a_partition_that_cannot_be_read_again_names_the_order(tuned):
    with pytest.raises(CutlassError, match="before PartitionForCutlass, or after RunCodegen"):
        transform.RunCodegen({"cutlass": {"sm": 90}})(transform.LegalizeOps()(tuned))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("[2,", "[3,", "later release"), ("float16", "f();", "holds the text")],
)
def test_a_stored_workload_is_data(tuned, old, new, cause):
    ((name, function),) = partitions(tvm.ir.load_json(tvm.ir.save_json(tuned)))
    text = str(function.attrs["cutlass.workload"])
    assert json.loads(text)[0] == 2
    assert workload_of("", function).label == "dense_relu"
    with pytest.raises(CutlassError, match=cause):
        workload_of(
            name.name_hint, function.with_attr("cutlass.workload", text.replace(old, new, 1))
        )
