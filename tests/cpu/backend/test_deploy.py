import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

from tests.support import models, serving
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.backend.manifest import signature
from tvm_cutlass_byoc.backend.reference import serve_with_numpy
from tvm_cutlass_byoc.runtime import device
from tvm_cutlass_byoc.runtime.manifest import Manifest, TensorSpec
from tvm_cutlass_byoc.runtime.other_weights import fit_weights
from tvm_cutlass_byoc.runtime.weights import read_weights, write_weights

N = relax.Var("n", "int64")


def module(body, *types, dataflow=True, **attrs):
    params = [relax.Var(f"p{i}", relax.TensorType(*ty)) for i, ty in enumerate(types)]
    builder = relax.BlockBuilder()
    with builder.function("main", params, attrs={"num_input": 1, **attrs}):
        if dataflow:
            with builder.dataflow():
                result = builder.emit_output(body(*params))
        else:
            result = body(*params)
        builder.emit_func_output(result)
    return builder.get()


# The body, the ops that stay in main, and the shapes of the prepared weights.
LIFTS = [
    (lambda x, a, b: op.matmul(x, op.concat([a, b], 1)), "kernel", [(8, 4)]),
    (lambda x, a, b: op.matmul(x, op.permute_dims(a)) + op.sum(b, 0), "kernel", [(4, 4), (4,)]),
    (lambda x, a, b: op.matmul(x, op.permute_dims(a, [0, 1])), "kernel", [(4, 4)]),
    (lambda x, a, b: op.matmul(op.matmul(x, a), a), "kernel kernel", [(4, 4)]),
    (lambda x, a, b: op.matmul(x, op.nn.relu(op.matmul(a, b))), "kernel", [(4, 4)]),
    (
        lambda x, a, b: x + op.strided_slice(a * b, [0], [0], [N], assume_inbound=True),
        "kernel",
        [(4, 4)],
    ),
    (
        lambda x, a, b: op.sum(x) + op.broadcast_to(a, (9, 4, 4)),
        "kernel item add broadcast_to",
        [(4, 4)],
    ),
    (lambda x, a, b: relax.Tuple([x * op.split(a, 4)[1], op.exp(b)]), "kernel", [(1, 4), (4, 4)]),
    (lambda x, a, b: op.exp(x), "kernel", []),
]


@pytest.mark.parametrize("index", range(len(LIFTS)))
def test_work_on_weights_alone_moves_to_load_time(index):
    body, ops, shapes = LIFTS[index]
    types = [((N, 4), "float32"), ((4, 4), "float32"), ((4, 4), "float32")]
    mod = module(body, *types, dataflow=index % 2 == 0)
    program = models.compiled(mod, {"p1": None, "p2": None})
    nodes = (node for graph in program.functions["main"].graphs for node in graph.nodes())
    assert " ".join(node.op for node in nodes if node.args and node.op != "tuple") == ops
    lifted = serve_with_numpy(program)
    assert relax.analysis.check_well_formed(lifted)

    lifted["original"] = relax.utils.copy_with_new_vars(mod["main"]).with_attr(
        "global_symbol", "original"
    )
    vm = relax.VirtualMachine(tvm.compile(lifted, "llvm"), tvm.cpu())
    random = np.random.default_rng(0)
    x, *weights = (tvm.runtime.tensor(random.random((n, 4), "float32")) for n in (3, 4, 4))
    prepared = vm["prepare_weights"](*weights) or []
    assert [weight.shape for weight in prepared] == shapes
    results = vm["main"](x, *prepared), vm["original"](x, *weights)
    for ours, theirs in zip(*([r] if hasattr(r, "shape") else r for r in results), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda i, t: op.take(t, op.reshape(op.astype(i, "int32"), (2, 2)), 0), (0, 9)),
        (lambda i, t: op.take(t, i + relax.const(2, "int64"), 0, mode="clip"), (-2, 7)),
        (lambda i, t: op.take(op.take(t, i, 0), i, 1), (0, 5)),
        (lambda i, t: op.take(t, i, 0, mode="wrap"), (-10, 9)),
        (lambda i, t: op.take(op.take(t, i, 0, mode="wrap"), i, 1), (0, 5)),
        (lambda i, t: op.take(t, op.astype(i, "uint32"), 0, mode="wrap"), (0, 9)),
        (lambda i, t: op.take(t, op.concat([op.tile(i, 2), op.zeros_like(i)]), -1), (0, 5)),
        (lambda i, t: op.gather_elements(t, op.reshape(i, (2, 2)), 1), (0, 5)),
        (
            lambda i, t: op.scatter_elements(t, op.reshape(i, (2, 2)), op.ones((2, 2), "float32")),
            (-10, 9),
        ),
        (lambda i, t: op.gather_nd(t, op.reshape(i, (4, 1))), (0, 9)),
        (lambda i, t: op.index_tensor(t, [op.zeros_like(i), i]), (0, 5)),
        (lambda i, t: op.take(t, op.minimum(i, relax.const(2, "int64")), 0), None),
    ],
)
def test_an_input_that_indexes_tables_gets_their_range(body, expected):
    main = module(body, ((4,), "int64"), ((10, 6), "float32"))["main"]
    manifest = signature.describe(main, {"p1": np.zeros((10, 6), "float32")}, 90)
    assert manifest.inputs[0].index_range == expected


@pytest.mark.parametrize(
    ("shape", "bounds", "params", "message"),
    [
        ((N,), {}, {"p1": np.zeros(())}, "need a range: n"),
        ((N, 2 * N), {"n": 4}, {"p1": np.zeros(())}, "p0 has the dimension"),
        ((N, N), {"n": 2**21}, {"p1": np.zeros(())}, r"2\^40 elements"),
        ((2,), {}, {"typo": np.zeros(())}, "p1 is missing; typo is not a weight"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(shape, bounds, params, message):
    mod = module(op.add, (shape, "float64"), ((), "float64"), tir_var_upper_bound=bounds)
    with pytest.raises(CutlassError, match=message):
        signature.describe(mod["main"], params, 90)


def test_the_manifest_and_weights_read_back_as_written(tmp_path):
    mod, params = serving.encoder(symbols=('a"\n', "é"))
    manifest = signature.describe(mod["main"], params, 90)
    manifest.write(tmp_path)
    assert Manifest.read(tmp_path) == manifest
    weights = {
        t: np.arange(6).reshape(2, 3).T.astype(t) for t in ("bfloat16", "float8_e4m3fn", "?")
    }
    write_weights(weights | {"scalar": np.array(1.5)}, tmp_path / "w")
    for name, array in read_weights(tmp_path / "w").items():
        np.testing.assert_array_equal(array, weights.get(name, np.array(1.5)), strict=True)


@pytest.mark.parametrize(
    ("gpu_sm", "driver", "built_for", "message"),
    [
        (None, (13, 0), 90, "needs an NVIDIA GPU"),
        (90, (12, 4), 90, "driver 580"),
        (80, (13, 0), 90, "built for sm_90.*again with sm=80"),
        (100, (13, 0), 90, "built for sm_90.*again with sm=100"),
        (80, (13, 0), 86, "built for sm_86"),
    ],
)
def test_a_gpu_that_cannot_run_the_library_is_named(
    monkeypatch, gpu_sm, driver, built_for, message
):
    monkeypatch.setattr(device, "gpu_info", lambda _: gpu_sm and device.GpuInfo("A GPU", gpu_sm, 1))
    monkeypatch.setattr(device, "driver_version", lambda: driver)
    with pytest.raises(CutlassError, match=message):
        device.require_gpu(0, built_for)


@pytest.mark.parametrize(
    ("built", "stored"),
    [
        ("layer.0.LayerNorm.weight", "bert.layer.0.LayerNorm.gamma"),
        ("cls.predictions.decoder.bias", "cls.predictions.bias"),
        ("lm_head.weight", "transformer.wte.weight"),
    ],
)
def test_a_checkpoints_own_spelling_of_a_weight_is_found(built, stored):
    given = {stored: np.array([1.5], "float32"), "position_ids": np.arange(3)}
    found = fit_weights([TensorSpec(built, "bfloat16", (1,))], given, "a file")
    assert {name: (str(w.dtype), w[0]) for name, w in found.items()} == {built: ("bfloat16", 1.5)}


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (["bert.layer.0.w", "bert.layer.1.w"], "bert.layer.1.w is not a weight"),
        (["teacher.layer.0.w", "student.layer.0.w"], "layer.0.w is missing"),
    ],
)
def test_a_checkpoint_of_a_deeper_model_or_of_two_is_refused(stored, message):
    specs = [TensorSpec("layer.0.w", "float16", (1,))]
    with pytest.raises(CutlassError, match=message):
        fit_weights(specs, dict.fromkeys(stored, np.ones(1)), "a file")
