"""`partition_for_cutlass` on the modules that TVM itself makes."""

import functools

import numpy as np
import pytest
import torch
import tvm
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend import detach_params
from tvm.script import relax as R

from tests.support import models, tvm_modules
from tests.support.tvm_modules import WIDTH, decoder, encoder, from_tvms_importer, ids
from tvm_cutlass_byoc import CutlassError, explain, partition_for_cutlass
from tvm_cutlass_byoc.backend.cpu import compile_quickly
from tvm_cutlass_byoc.backend.library import build_executable
from tvm_cutlass_byoc.backend.outlining import from_partitions
from tvm_cutlass_byoc.backend.reference import serve_with_numpy
from tvm_cutlass_byoc.backend.widening import widen
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.report import report_on
from tvm_cutlass_byoc.runtime.device import gpu_info
from zoo import programs


def on_llvm(mod):
    return relax.VirtualMachine(compile_quickly(widen(mod)), tvm.cpu())


@pytest.fixture(params=["reference", pytest.param("native", marks=pytest.mark.gpu)])
def machine(request):
    """Builds a partitioned module. Returns its VM, and what puts an array where that runs."""

    def build(mod):
        if request.param == "reference":
            return on_llvm(serve_with_numpy(from_partitions(mod, Options(90)))), tvm.runtime.tensor
        machine = relax.VirtualMachine(programs.build(mod, gpu_info().sm).jit(), tvm.cuda())
        return machine, functools.partial(tvm.runtime.tensor, device=tvm.cuda())

    return build


def assert_near(found, expected, limit=5e-3):
    assert models.relative_error(found.numpy(), expected.numpy()) < limit


@functools.cache
def imported(family, key_heads):
    """The model's outputs, its launches from our frontend, and its module from TVM's."""
    model = encoder(family, key_heads)
    launches = report_on(models.compiled(*tvm_modules.from_our_frontend(model))).launches
    return model(ids()).detach(), launches, from_tvms_importer(model, ids())


@pytest.mark.parametrize(("family", "key_heads"), [("bert", 2), ("llama", 1)])
def test_tvms_importer_and_its_mixed_precision(machine, family, key_heads):
    expected, ours, mod = imported(family, key_heads)
    mod = partition_for_cutlass(relax.transform.ToMixedPrecision()(mod))
    assert len(explain(mod).launches) <= len(ours) + 1 <= 13
    vm, tensor = machine(mod)
    assert_near(vm["main"](tensor(ids().numpy()))[0], expected)


@pytest.mark.parametrize(("family", "key_heads"), [("bert", 2), ("llama", 1)])
def test_a_dtype_converts_embedded_weights_and_the_bodies_run_on_llvm(family, key_heads):
    expected, ours, mod = imported(family, key_heads)
    mod = partition_for_cutlass(mod, annotate_codegen=False, dtype="float16")
    assert explain(mod).launches == ours
    assert_near(on_llvm(mod)["main"](tvm.runtime.tensor(ids().numpy()))[0], expected)


def test_a_residual_in_fp32_may_outgrow_float16(machine):
    def body(x, w, gain):
        branch = op.astype(op.astype(op.matmul(x, w, out_dtype="float32"), "float16"), "float32")
        rows = op.astype(op.nn.rms_norm(branch + op.astype(x, "float32"), gain), "float16")
        return op.matmul(rows, w)

    mod = programs.program(body, (4, 64), (64, 64), (64, "float32"), num_input=1)
    params = {"x1": np.eye(64, dtype="float16"), "x2": np.ones(64, "float32")}
    mod = partition_for_cutlass(mod, params)
    assert len(explain(mod).offloaded) == 2
    vm, tensor = machine(mod)
    found = vm["main"](tensor(np.full((4, 64), 6e4, "float16")))
    np.testing.assert_allclose(found.numpy(), 1, rtol=2e-3)


def test_products_in_fp32_stay_so_and_are_named():
    mod = from_tvms_importer(torch.nn.Linear(8, 8), torch.ones(2, 8), keep_params_as_input=True)
    report = explain(partition_for_cutlass(*detach_params(mod)))
    assert report.slow_products == ["dense_bias float32 m=2 n=8 k=8"]
    assert "no tensor cores" in str(report)
    assert not explain(partition_for_cutlass(*detach_params(mod), dtype="float16")).slow_products


def stock(name, x, **settings):
    mod, params = decoder(tokens=len(x[0]), **settings)
    return on_llvm(mod)[name](*map(tvm.runtime.tensor, (x, *params.values())))


def tokens(count):
    return np.random.default_rng(0).standard_normal((1, count, WIDTH)).astype("float16")


@pytest.mark.parametrize(
    "settings", [{}, {"param_mode": "packed"}, {"in_subroutines": True, "tokens": 5}], ids=str
)
def test_each_function_of_an_exported_module(machine, settings):
    mod = partition_for_cutlass(*decoder(**settings))
    counts = {name: len(each) for name, each in explain(mod).launches_by_function.items()}
    assert counts == {"decode": 10, "prefill": 10}
    assert "Launches of decode: 10, 0 of them TVM's" in str(explain(mod))
    vm, tensor = machine(mod)
    for name, x in {"prefill": tokens(5), "decode": tokens(1)}.items():
        assert_near(vm[name](tensor(x)), stock(name, x))


def test_weights_that_are_passed_are_never_copied_and_lifted_ones_get_every_fusion(machine):
    (mod, params), x = decoder(), tokens(5)
    plain, lifted = (partition_for_cutlass(mod, lift_weights=each) for each in (False, True))
    assert [var.ty for var in plain["decode"].params] == [var.ty for var in mod["decode"].params]
    assert not explain(plain).weight_ops
    assert any("neither bound nor lifted" in line for line in explain(plain).unfused)
    assert len(explain(lifted).launches_by_function["prefill"]) == 10

    vm, tensor = machine(lifted)
    weights = vm["prefill_transform_params"]([*map(tensor, params.values())])
    assert_near(vm["prefill"](tensor(x), *weights), stock("prefill", x))
    with pytest.raises(CutlassError, match="num_input"):
        partition_for_cutlass(mod, params, lift_weights=True)


@pytest.mark.nvcc
@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_tvms_cuda_graphs_hold_our_calls_at_dynamic_sizes(runs):
    def body(x, w):
        return functools.reduce(lambda h, _: op.nn.relu(op.linear(h, w)), range(4), x)

    mod = programs.program(body, ("rows", 64), (64, 64), bounds={"rows": (1, 16)})
    mod = partition_for_cutlass(mod, {"x1": 2 * np.eye(64, dtype="float16")})
    mod["main"] = mod["main"].with_attr("relax.rewrite_cuda_graph.capture_symbolic_vars", ["rows"])
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        executable = programs.build(mod, gpu_info().sm if runs else 90)
    assert "cuda_graph.run_or_capture" in executable.mod["as_text"]()
    run = programs.Runner(mod, executable.jit(), tvm.cuda()) if runs else None
    for number, rows in enumerate([3, 16, 3, 16, 1] if runs else []):
        np.testing.assert_array_equal(
            run(np.full((rows, 64), number)), np.full((rows, 64), 16 * number)
        )


@pytest.mark.parametrize("lifts", [False, True])
def test_a_cache_holds_back_only_what_it_touches(lifts):
    mod, params = decoder("packed", has_cache=True)
    mod = partition_for_cutlass(mod, None if lifts else params, lift_weights=lifts)
    launches = explain(mod).launches_by_function["prefill"]
    assert sum(name.startswith("dense_gated_rms") for name in launches) == 2
    assert not any(name.startswith("tvm:") for name in launches)


def test_a_cache_keeps_its_values():
    mod, params = decoder(has_cache=True, tokens=5)
    served = serve_with_numpy(from_partitions(partition_for_cutlass(mod, params), Options(90)))
    found = []
    for vm, weights in ((on_llvm(served), ()), (on_llvm(mod), params.values())):
        x, *weights = map(tvm.runtime.tensor, (tokens(5), *weights))
        found.append(vm["prefill"](x, *vm["_initialize_effect"](), *weights)[0])
    assert_near(*found)


@pytest.mark.nvcc
def test_a_branch_shares_no_storage_with_the_code_round_it():
    @R.function
    def main(x: R.Tensor((64, 64), "float16"), c: R.Tensor((), "bool")):
        if c:  # noqa: SIM108
            y = R.matmul(R.matmul(x, x), x)
        else:
            y = x
        return R.matmul(R.matmul(y, x), x)

    mod = partition_for_cutlass(tvm.IRModule({"main": main}))
    text = build_executable(serve_with_numpy(from_partitions(mod, Options(90))), 90).as_text()
    storages, tensors = (text.count(f"call  vm.builtin.alloc_{x}") for x in ("storage", "tensor"))
    assert storages == tensors > 3


@pytest.mark.parametrize("written", ["copy", "source"])
def test_a_write_in_place_reaches_no_tensor_that_was_only_equal(written):
    @tvm.register_global_func("test.scripts.double", override=True)
    def double(tensor):
        tensor.copyfrom(2 * tensor.numpy())

    x, builder = relax.Var("x", relax.TensorType([4, 4], "float32")), relax.BlockBuilder()
    with builder.function("main", [x], pure=False):
        source, twin = builder.emit(op.matmul(x, x)), builder.emit(op.matmul(x, x))
        copy = builder.emit(op.multiply(source, relax.const(np.float32(1))))
        target = copy if written == "copy" else source
        builder.emit(relax.Call(relax.ExternFunc("test.scripts.double"), [target]))
        builder.emit_func_output(relax.Tuple([source, copy, twin]))
    mod = partition_for_cutlass(builder.get(), annotate_codegen=False)
    found = on_llvm(mod)["main"](tvm.runtime.tensor(np.eye(4, dtype="float32")))
    assert [each.numpy()[0, 0] for each in found] == ([1, 2, 1] if written == "copy" else [2, 1, 1])


def batch_norm(x, w, *statistics):
    y = op.nn.conv2d(x, w, padding=1)
    gain, shift, mean, spread = statistics
    return op.nn.relu(op.nn.batch_norm(y, gain, shift, mean, op.abs(spread), 1, training=False)[0])


OPS = {
    "conv1d": (
        lambda x, w: op.nn.conv1d(x, w, strides=2, padding=(1, 2), data_layout="NWC"),
        lambda x, w: torch.conv1d(torch.nn.functional.pad(x.mT, (1, 2)), w, stride=2).mT,
        [(2, "n", 8), (16, 8, 3)],
    ),
    "einsum": (
        lambda x, w: op.einsum([x, w], "bnk,hk->bhn"),
        functools.partial(torch.einsum, "bnk,hk->bhn"),
        [(2, "n", 8), (16, 8)],
    ),
    "batch norm": (
        batch_norm,
        lambda x, w, g, b, m, v: torch.nn.functional.batch_norm(
            torch.conv2d(x, w, padding=1), m, v.abs(), g, b
        ).relu(),
        [(2, 8, 5, 5), (8, 8, 3, 3), *[(8,)] * 4],
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_ops_that_only_tvm_spells(machine, name):
    body, reference, shapes = OPS[name]
    random = np.random.default_rng(0)
    sized = ([11 if size == "n" else size for size in shape] for shape in shapes)
    x, *weights = (random.standard_normal(shape).astype("float16") for shape in sized)
    mod = programs.program(body, *shapes, bounds={"n": (3, 64)})
    mod = partition_for_cutlass(mod, {"main": weights})
    report = explain(mod)
    assert (len(report.offloaded), report.declined) == (1, [])
    assert set(report.other_ops) <= {"permute_dims", "reshape"}
    vm, tensor = machine(mod)
    expected = reference(*(torch.from_numpy(each).float() for each in (x, *weights)))
    assert_near(vm["main"](tensor(x)), expected)


def test_what_is_heavy_and_stays_with_tvm_is_named():
    cube = programs.program(op.nn.conv3d, (1, 2, 4, 4, 4), ("count", 2, 3, 3, 3))
    assert "a dynamic size" in explain(partition_for_cutlass(cube)).declined[0]
    lowered = relax.transform.LegalizeOps()(programs.program(op.matmul, (4, 8), (8, 8)))
    assert "before LegalizeOps" in explain(partition_for_cutlass(lowered)).declined[0]
    assert "has not been through" in explain(cube).unfused[0]


def test_a_plain_block_is_fused_as_a_dataflow_block_is():
    mod = relax.transform.ToNonDataflow()(programs.program(op.nn.relu, (4, 8)))
    assert len(explain(partition_for_cutlass(mod)).launches) == 1
