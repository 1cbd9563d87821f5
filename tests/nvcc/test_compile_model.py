import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import relax

from tests.support import models, serving
from tvm_cutlass_byoc import CutlassError, compile_model, has_cutlass, pipeline
from tvm_cutlass_byoc.backend import tvm_kernels
from tvm_cutlass_byoc.backend.library import build_executable
from tvm_cutlass_byoc.backend.lowering import flatten_empty_constants
from tvm_cutlass_byoc.backend.reference import serve_with_numpy
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.runtime.library import open_library
from tvm_cutlass_byoc.runtime.session import OPEN
from tvm_cutlass_byoc.runtime.weights import read_weights
from zoo.programs import program

SYMBOLS, INPUTS = ("class", 'a"; #error\n'), ("int", "$(exit 1)/../é")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("out") / "a $folder é"
    return compile_model(*serving.encoder(SYMBOLS, INPUTS), folder, sm=90, tune=False)


def test_the_folder_holds_machine_code_the_original_weights_and_a_manifest(folder):
    assert has_cutlass()
    assert {file.name for file in folder.iterdir()} == {
        "manifest.json",
        "model.so",
        "weights.safetensors",
    }
    assert read_weights(folder / "weights.safetensors").keys() == serving.random_weights(0).keys()
    assert b"__launch_bounds__" not in (folder / "model.so").read_bytes()
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["dimensions"] == {SYMBOLS[0]: [1, 6], SYMBOLS[1]: [1, 48]}
    assert [spec["index_range"] for spec in manifest["inputs"]] == [[0, 99], None]
    library = open_library(folder / "model.so")
    for name in (OPEN, "vm.builtin.alloc_storage", "vm.builtin.alloc_tensor"):
        assert library.implements_function(name, query_imports=True)


def test_a_folder_is_built_again_only_if_something_has_changed(tmp_path, monkeypatch):
    builds, build = [], pipeline._build
    monkeypatch.setattr(pipeline, "_build", lambda *x: builds.append(x) or build(*x))

    def is_built(shift=1, weight=1, name="n", **options):
        table = relax.const(np.full(8, shift, "float32"))
        sizes = {"bounds": {name: (1, 4)}, "dtype": "float32"}
        mod = program(lambda x, w: x * w + table, (name, 8), (8,), **sizes)
        params = {"x1": np.full(8, weight, "float32")}
        compile_model(mod, params, tmp_path, 90, **{"tune": False, "check": False} | options)
        return bool(builds) and bool(builds.pop())

    assert [is_built(), is_built()] == [True, False]
    changes = {}
    for change in ({"shift": 2}, {"weight": -1}, {"name": "m"}, {"check": True}):
        changes |= change
        assert [is_built(**changes), is_built(**changes)] == [True, False]
    for file in ("model.so", "weights.safetensors"):
        (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-1] + b"?")
        assert is_built(**changes)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(("family", "seq"), [("roberta", 40), ("mpnet", (1, 64))])
def test_positions_counted_from_the_ids_build_for_cuda(family, seq):
    served = models.compiled(*from_huggingface(models.tiny_model(family, layers=1), 4, seq))
    assert "sum" in build_executable(serve_with_numpy(served), 90).as_text()


@pytest.mark.parametrize("batch", [4, (1, 4)])
@pytest.mark.parametrize("seq", [40, (1, 64)])
def test_dropping_padding_builds_for_cuda(batch, seq):
    served = models.compiled(*from_huggingface(models.tiny_model(layers=1), batch, seq), True)
    assert "sum" in build_executable(serve_with_numpy(served), 90).as_text()


def test_a_library_with_an_empty_constant_loads(tmp_path):
    empty = relax.const(np.zeros((4, 0), "float32"))
    mod = program(lambda x: relax.Tuple([relax.op.concat([x, empty], 1), empty]), (4, 8, "float32"))
    assert open_library(compile_model(mod, {}, tmp_path, 90, tune=False) / "model.so")
    joined, returned = models.run_llvm(flatten_empty_constants(mod), {"x0": np.ones((4, 8))})
    assert (joined.sum(), returned.shape) == (32, (4, 0))


def test_a_sum_of_products_launches_no_thread_past_its_last_row(monkeypatch):
    sources = []
    monkeypatch.setattr(tvm_kernels, "compile_fatbin", lambda code, _: sources.append(code) or b"")
    build_executable(program(lambda a, b: relax.op.sum(a * b, -1), (7, 5), (5,), dtype="int32"), 90)
    assert "[((int)blockIdx.x)] = " in sources[0]
    assert "threadIdx.y" not in sources[0]


def test_loading_needs_no_compiler_and_says_when_there_is_no_gpu(folder):
    script = """
import sys, tvm_cutlass_byoc
sys.modules["torch"] = None
try:
    tvm_cutlass_byoc.load(sys.argv[1])
except tvm_cutlass_byoc.CutlassError as error:
    print(error)
"""
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1", "CUDA_VISIBLE_DEVICES": ""}
    command, root = [sys.executable, "-c", script, folder], Path(__file__).parents[2]
    assert "needs an NVIDIA GPU" in subprocess.check_output(
        command, env=environment, cwd=root, text=True
    )


def test_a_branch_on_a_tensor_is_refused_and_the_earlier_folder_stays(folder):
    flag, x = (
        relax.Var("flag", relax.TensorType((), "bool")),
        relax.Var("x", relax.TensorType((4,), "float32")),
    )
    builder = relax.BlockBuilder()
    with builder.function("main", [flag, x]):
        builder.emit_func_output(relax.If(flag, x, x))
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(CutlassError, match="cannot run as a CUDA graph"):
        compile_model(builder.get(), {}, folder, sm=90, tune=False)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
