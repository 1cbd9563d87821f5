"""Each op that a frontend imports compiles with nvcc in each type, and is right on a GPU."""

import json

import numpy as np
import pytest
import torch
from tvm import relax

from tests.support import file_ops, models, torch_ops
from tests.support.onnx_graphs import Case, quantized_cases, save_together
from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.backend import library
from tvm_cutlass_byoc.backend.calls import with_external_calls
from tvm_cutlass_byoc.frontend import from_onnx, from_relay, from_torch
from tvm_cutlass_byoc.frontend.onnx import ops as onnx_ops
from tvm_cutlass_byoc.frontend.relay import ops as relay_ops
from tvm_cutlass_byoc.graph import relax_ir
from zoo.programs import program

TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}


def onnx_model(dtype, folder):
    inputs = save_together(file_ops.onnx_cases(dtype), path := folder / "model.onnx", opset=24)
    return from_onnx(path), inputs


def relay_model(dtype, folder):
    path, inputs = file_ops.relay_model(dtype, folder)
    return from_relay(path), inputs


def torch_model(dtype, folder):
    groups = (cases for group, cases in torch_ops.GROUPS.items() if group != "edges")
    module = torch_ops.Cases({name: case for cases in groups for name, case in cases.items()})
    arrays = file_ops.arrays(dtype)
    x, n = arrays["x"], arrays["n"] * 2 - 3
    example = torch.tensor(x.astype("float32")).to(getattr(torch, dtype)), torch.tensor(n)
    return from_torch(module, example), {"x": x, "n": n}


def quantized_model(dtype, folder):
    """These ops' scales are float32 by their definition, so the import converts the model."""
    inputs = save_together(quantized_cases(), path := folder / "model.onnx")
    return from_onnx(path, dtype=dtype), inputs


MODELS = [onnx_model, relay_model, torch_model]


def test_the_models_hold_every_op(tmp_path):
    graphs = (case.graph() for case in (*file_ops.onnx_cases("float32"), *quantized_cases()))
    used = {f"{node.domain}.{node.op_type}".lstrip(".") for graph in graphs for node in graph.node}
    assert onnx_ops.CONVERTERS.keys() - used == set()
    nodes = json.loads(file_ops.relay_model("float32", tmp_path)[0].read_text())["nodes"]
    used = {node.get("repr_str", node["type_key"]) for node in nodes}
    assert relay_ops.CONVERTERS.keys() - used == set()


def left_to_tvm(imported):
    return with_external_calls(models.compiled(*imported))[0]


def assert_compiles(mod):
    modules = library.build_executable(mod, 90).mod._collect_from_import_tree(lambda _: True)
    assert "cuda" in {each.kind for each in modules}


def distinct_calls(mods):
    """One call for each op and each list of types that it meets. Most cases share theirs."""
    calls = {}
    for _, function in (each for mod in mods for each in relax_ir.functions(mod)):
        for binding in relax_ir.bindings(function.body):
            call, op = binding.value, relax_ir.op_name(binding.value)
            if op and op != "call_dps_packed":
                tensors = (call, *relax_ir.operands(call))
                calls.setdefault((op, *(str(getattr(x.ty, "dtype", "")) for x in tensors)), call)
    return calls.values()


def module_of(calls):
    """Each call reads inputs of its own, so it is a kernel of its own."""
    inputs = []

    def fresh(operand):
        if isinstance(operand, relax.Tuple):
            return relax.Tuple(list(map(fresh, operand.fields)))
        if not isinstance(operand, relax.Var):
            return operand
        inputs.append(relax.Var(f"x{len(inputs)}", operand.ty))
        return inputs[-1]

    calls = [relax.Call(x.op, list(map(fresh, x.args)), x.attrs, x.ty_args) for x in calls]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            results = builder.emit_output(relax.Tuple(calls))
        builder.emit_func_output(results)
    return builder.get()


def test_each_op_that_is_left_to_tvm_compiles_in_each_type(tmp_path):
    """Our own kernels are left to the test on a GPU: their templates take minutes to compile."""
    imports = (m(dtype, tmp_path)[0] for m in (*MODELS, quantized_model) for dtype in TOLERANCES)
    assert_compiles(module_of(distinct_calls(map(left_to_tvm, imports))))


def test_a_chain_of_selects_compiles_in_bounded_time(tmp_path):
    """Inlined into one expression, this op's clips kept TVM's simplifier busy for many minutes."""
    case = Case("y, s, z = DynamicQuantizeLinear(x)", file_ops.arrays("bfloat16"))
    save_together([case], path := tmp_path / "model.onnx")
    assert_compiles(left_to_tvm(from_onnx(path)))


def test_a_pad_of_a_dynamic_width_compiles_with_an_operand_along_it(tvm_sources):
    def padded(x, row):
        scaled = relax.op.permute_dims(relax.op.multiply(x, row), [0, 2, 3, 1])
        return relax.op.nn.pad(scaled, [0, 0, 0, 0, 0, 7, 0, 0])

    assert_compiles(program(padded, ("batch", 8, "height", "width"), ("width",)))
    assert "| (int64_t)0" in tvm_sources[0]


@pytest.mark.parametrize("sm", [80, 90])
def test_fp8_is_cudas_own_on_every_gpu(sm, tvm_sources):
    module = torch_ops.module_of(lambda x: x.to(torch.float8_e5m2).float())
    library.build_executable(left_to_tvm(from_torch(module, torch.ones(4))), sm)
    assert "(__nv_fp8_e5m2)x" in "".join(tvm_sources)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("model", MODELS)
def test_the_whole_build_gives_the_values_of_the_cpu(model, dtype, tmp_path):
    """tests/cpu holds the CPU's values to each source's."""
    imported, inputs = model(dtype, tmp_path)
    folder = compile_model(*imported, tmp_path / "model", tune=False, check=False)
    pairs = zip(load(folder)(**inputs), models.serve_on_cpu(*imported)(**inputs), strict=True)
    names, limit, faults = imported[0]["main"].attrs["output_names"], TOLERANCES[dtype], {}
    for name, pair in zip(names, pairs, strict=True):
        found, wanted = (np.asarray(x).astype("float64") for x in pair)
        slack = limit * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if found.shape != wanted.shape or not np.allclose(found, wanted, 0, slack, equal_nan=True):
            faults[str(name)] = found, wanted
    assert faults == {}
