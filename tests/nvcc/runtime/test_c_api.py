"""A bundle, and its C API: on the mock of CUDA, and on a GPU."""

import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save
from tvm import relax

from tests.support import serving
from tests.support.serving import IDS, MASK, MAX_BATCH, MAX_SEQ, request, with_value
from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.backend import tvm_kernels
from tvm_cutlass_byoc.cli import main
from tvm_cutlass_byoc.codegen.toolchain.locate import find_nvcc
from tvm_cutlass_byoc.runtime.device import gpu_info
from tvm_cutlass_byoc.runtime.weights import write_weights
from zoo.c_api import GPU, HOST, Api, Status, sizes, tensors

EXAMPLE = Path(__file__).parents[3] / "models/run_tokens.c"


def export(folder, bundle):
    return main(["export", str(folder), "-o", str(bundle)])


def compiled(mod, params, folder):
    return compile_model(mod, params, folder, gpu_info().sm if gpu_info() else 90, tune=False)


@pytest.fixture(scope="module")
def folder(device, tmp_path_factory):
    return compiled(*serving.encoder(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def bundle(folder, tmp_path_factory):
    bundle = tmp_path_factory.mktemp("out") / "bundle"
    assert export(folder, bundle) == 0
    return bundle


@pytest.fixture(scope="module")
def api(bundle):
    tvm_kernels._module_factory()  # With no driver, this loads a stand-in.
    return Api(bundle)


@pytest.fixture(scope="module")
def model(api, bundle):
    yield (model := api.opened(bundle / "model"))
    api.close(model)


def run(api, model, *inputs, stream=None):
    outputs = api.empty_outputs(model, given := tensors(*inputs))
    assert not api.run(model, given, 2, tensors(*outputs), 2, stream), api.last_error()
    return outputs


def assert_right(api, model, ids=IDS, mask=MASK, seed=0):
    np.testing.assert_array_equal(run(api, model, ids, mask)[0], serving.expected(ids, mask, seed))


def assert_refused(api, status, expected, message):
    assert Status(status) == expected, api.last_error()
    assert re.search(message, api.last_error().decode())


def test_the_getters_describe_each_tensor(api, model):
    def described(spec):
        arrays = spec.min_shape, spec.max_shape, spec.dimensions
        return spec.name, spec.code, spec.bits, *(each[: spec.ndim] for each in arrays)

    assert (api.input_count(model), api.output_count(model), api.input_count(None)) == (2, 2, 0)
    assert described(api.input(model, 1).contents) == (
        *(b"attention_mask", 0, 64),
        *([1, 1], [MAX_BATCH, MAX_SEQ], [b"batch", b"seq"]),
    )
    assert described(api.output(model, 1).contents) == (
        *(b"first token", 2, 16),
        *([1, 1, 128], [MAX_BATCH, 1, 128], [b"batch", None, None]),
    )
    assert not any([api.input(model, 2), api.output(model, -1), api.output(None, 0)])


def test_threads_get_pythons_bits_at_every_shape(api, model, folder):
    python = load(folder)
    cases = [request(1 + seed % 6, 1 + seed * 5 % MAX_SEQ, seed) for seed in range(24)]
    expected = [[each.tobytes() for each in python(*inputs)] for inputs in cases]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda inputs: run(api, model, *inputs), cases)
        assert [[each.tobytes() for each in outputs] for outputs in found] == expected
    assert_right(api, model, IDS.astype("int32"), MASK.astype("uint8"))


def test_a_call_follows_the_work_on_the_callers_stream(api, model, device):
    if device != "cuda":
        pytest.skip("the mock has no streams")
    wide = np.stack([np.zeros_like(IDS), MASK, IDS]).transpose(0, 2, 1).copy()
    ids, mask, late = (each.T for each in torch.from_numpy(wide).cuda())
    inputs = tensors(ids, mask)
    inputs[0].strides = inputs[1].strides = sizes(*ids.stride())
    outputs = [torch.from_numpy(each).cuda() for each in api.empty_outputs(model, inputs)]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        ids.copy_(late)
        assert not api.run(model, inputs, 2, tensors(*outputs), 2, stream.cuda_stream)
        np.testing.assert_array_equal(outputs[0].cpu(), serving.expected(IDS, MASK))
    for field, value, message in [
        ("device", HOST, "a GPU's memory"),
        ("byte_offset", 4, "aligned"),
    ]:
        wrong = type(inputs).from_buffer_copy(inputs)
        setattr(wrong[0], field, value)
        status = api.run(model, wrong, 2, tensors(*outputs), 2, None)
        assert_refused(api, status, Status.BAD_ARGUMENT, message)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        late += 1
        status = api.run(model, inputs, 2, tensors(*outputs), 2, stream.cuda_stream)
    assert_refused(api, status, Status.BAD_ARGUMENT, "cannot be captured")
    assert_right(api, model)


BAD_INDICES = with_value(IDS, 100)
# Which tensor of the call is changed, counting the inputs and then the outputs, and how.
MISTAKES = [
    (0, "data", None, Status.BAD_ARGUMENT, "input_ids has a null pointer"),
    (3, "data", None, Status.BAD_ARGUMENT, "first token has a null pointer"),
    (1, "shape", None, Status.BAD_ARGUMENT, r"inputs\[1\].shape is a null"),
    (2, "shape", None, Status.BAD_ARGUMENT, r"outputs\[0\].shape is a null"),
    (0, "ndim", -1, Status.BAD_SHAPE, "ndim is -1"),
    (0, "ndim", 1, Status.BAD_SHAPE, r"shape \(2,\), but this build takes \(batch, seq\)"),
    (0, "shape", sizes(2, -5), Status.BAD_SHAPE, "seq from 1 to 48"),
    (0, "shape", sizes(2**62, 2**62), Status.BAD_SHAPE, "batch from 1 to 6"),
    (1, "shape", sizes(2, 4), Status.BAD_SHAPE, "in input_ids it is 5"),
    (2, "shape", sizes(2, 4, 128), Status.BAD_SHAPE, r"these inputs give \(2, 5, 128\)"),
    (0, "strides", sizes(1, 2), Status.BAD_ARGUMENT, "must be dense"),
    (2, "strides", sizes(0, 0, 0), Status.BAD_ARGUMENT, "must be dense"),
    (2, "bits", 32, Status.BAD_ARGUMENT, "hidden must be dense, and float16"),
    (0, "bits", 0, Status.BAD_ARGUMENT, "does not convert"),
    (0, "lanes", 0, Status.BAD_ARGUMENT, "does not convert"),
    (1, "code", 200, Status.BAD_ARGUMENT, "does not convert"),
    (0, "device", GPU, Status.BAD_ARGUMENT, "input_ids is the host's memory"),
    (2, "device", GPU, Status.BAD_ARGUMENT, "hidden is the host's memory"),
    (3, "device", GPU, Status.BAD_ARGUMENT, "all on the host, or all on the GPU"),
    (0, "device", 0, Status.BAD_ARGUMENT, "input_ids is the host's memory"),
    (0, "data", BAD_INDICES.ctypes.data, Status.BAD_VALUE, r"input_ids\[1, 2\] is 100,"),
]


def test_a_mistake_has_its_status_and_the_next_call_is_right(api, model):
    arrays = api.empty_outputs(model, tensors(IDS, MASK))
    for place, field, value, status, message in MISTAKES:
        inputs, outputs = tensors(IDS, MASK), tensors(*arrays)
        setattr((inputs, outputs)[place // 2][place % 2], field, value)
        assert_refused(api, api.run(model, inputs, 2, outputs, 2, None), status, message)
        assert_right(api, model)
    inputs, outputs = tensors(IDS, MASK), tensors(*arrays)
    for function, arguments, message in [
        (api.run, (None, inputs, 2, outputs, 2, None), "`model` is a null"),
        (api.run, (model, None, 2, outputs, 2, None), "`inputs` is a null"),
        (api.run, (model, inputs, 2, None, 2, None), "`outputs` is a null"),
        (api.run, (model, inputs, 1, outputs, 2, None), "has 2 inputs, but 1"),
        (api.run, (model, inputs, 2, outputs, 0, None), "has 2 outputs, but 0"),
        (api.output_shape, (model, inputs, 2, 2, sizes(0)), "no output 2"),
        (api.output_shape, (model, inputs, 2, 0, None), "`shape` is a null"),
        (api.synchronize, (None,), "`model` is a null"),
        (api.open, (None, 0, ctypes.c_void_p()), "`folder` is a null"),
        (api.open, (b".", 0, None), "`model` is a null"),
    ]:
        assert_refused(api, function(*arguments), Status.BAD_ARGUMENT, message)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(api.last_error).result() == b""
    api.close(None)
    assert api.synchronize(model) == Status.OK
    assert_right(api, model)


def test_a_damaged_folder_is_named_and_other_weights_are_read(api, bundle, tmp_path):
    copy, weights = shutil.copytree(bundle / "model", tmp_path / "é"), serving.random_weights(1)
    fields = json.loads((copy / "manifest.json").read_text())

    def header(text):
        return len(text).to_bytes(8, "little") + text

    def refuses(name, content, message):
        original, model = (copy / name).read_bytes(), ctypes.c_void_p(1)
        (copy / name).unlink() if content is None else (copy / name).write_bytes(content)
        status = api.open(os.fsencode(copy), 0, model)
        assert_refused(api, status, Status.BAD_FOLDER, f"{name}.*{message}")
        assert not model
        (copy / name).write_bytes(original)

    for name in ("model.so", "weights.safetensors", "manifest.json"):
        whole = (copy / name).read_bytes()
        for size in (0, 5, 40, len(whole) // 2, len(whole) - 2):
            refuses(name, whole[:size], "truncated")
        refuses(name, None, "No such file")
        refuses(name, b"version https://git-lfs.github.com/spec/v1", "git lfs pull")
    for content, message in {
        save(weights | {"bias": np.zeros(128, "int16")}): r"is I16 \(128,\), not F16 \(128,\)",
        save(weights | {"more": np.zeros(1)}): "more is not a weight",
        save(weights) + b"?": "do not end with it",
        header(b"{}"): "table is missing",
        header(b"[" * 100_000): "nested",
        header(b'{"table": 3}'): "damaged",
        b"\xff" * 64: "within its header",
    }.items():
        refuses("weights.safetensors", content, message)
    for change, message in [
        ({"format_version": 1}, "Compile the model again"),
        ({"inputs": 3}, "damaged"),
        ({"outputs": fields["outputs"][:1]}, "does not list the model's outputs"),
        ({"dimensions": {}}, "damaged"),
    ]:
        refuses("manifest.json", json.dumps(fields | change).encode(), message)

    write_weights(weights, copy / "weights.safetensors")
    assert_right(api, model := api.opened(copy), seed=1)
    api.close(model)
    write_weights(
        {n: np.full_like(w, 100) for n, w in weights.items()}, copy / "weights.safetensors"
    )
    model, ones = api.opened(copy), np.ones_like(MASK)
    outputs = api.empty_outputs(model, inputs := tensors(IDS, ones))
    status = api.run(model, inputs, 2, tensors(*outputs), 2, None)
    assert_refused(api, status, Status.OVERFLOW, "output 'hidden', 'first token' held")
    assert np.isposinf(outputs[0]).all()
    api.close(model)


def test_a_server_shares_a_model_and_may_close_it_at_any_time(bundle, device, tmp_path):
    if device != "cuda":
        pytest.skip("the program calls CUDA itself")
    source, program = Path(serving.__file__).with_name("demanding_user.cc"), tmp_path / "user"
    flags = [f"-I{bundle}/include", f"-L{bundle}/lib", f"-Xlinker=-rpath={bundle}/lib"]
    flags += [f"-L{each}" for each in find_nvcc().library_dirs]
    subprocess.run([find_nvcc().path, source, *flags, "-ltvm_cutlass", "-o", program], check=True)
    for ending in ("in time", "at exit", "never", "after a fault"):
        done = subprocess.run([program, bundle / "model", ending], capture_output=True, check=False)
        assert (ending, done.returncode, done.stdout + done.stderr) == (ending, 0, b"")


def test_export_keeps_other_files_and_refuses_what_would_not_run(folder, tmp_path, capsys):
    (bundle := tmp_path / "bundle").mkdir()
    (mine := bundle / "mine").write_text("mine")
    assert export(folder, bundle) == 2
    assert list(bundle.iterdir()) == [mine]
    mine.unlink()
    assert export(folder, bundle) == 0
    mine.write_text("mine")
    assert export(bundle / "model", bundle) == 0
    assert mine.read_text() == "mine"
    runtime = [x for x in bundle.rglob("*") if x.is_file() and x.parent.name != "model"]
    assert sum(path.stat().st_size for path in runtime) <= 15 << 20
    capsys.readouterr()
    for name in ("weights.safetensors", "model.so"):
        (bundle / "model" / name).write_bytes((folder / name).read_bytes()[:-1])
        assert export(bundle / "model", tmp_path / "other") == 2
        assert name in capsys.readouterr().err
    assert not (tmp_path / "other").exists()


def test_the_example_builds_with_gcc_and_gives_pythons_bits(device, tmp_path):
    def body(ids, mask):
        """It has no kernel of ours, which on the mock would be Python's."""
        table = relax.const(np.random.default_rng(0).standard_normal((9, 8)).astype("float32"))
        return relax.op.tanh(
            relax.op.take(table, ids * mask, axis=0) + relax.op.take(table, ids, axis=0)
        )

    row = (1, "seq"), "int64"
    folder = compiled(serving.function(body, input_ids=row, attention_mask=row), {}, tmp_path / "m")
    assert export(folder, tmp_path / "first") == 0
    bundle = (tmp_path / "first").rename(tmp_path / "a bundle")
    environment = {"PATH": os.environ["PATH"], "PKG_CONFIG_PATH": str(bundle / "lib/pkgconfig")}
    query = ["pkg-config", "--cflags", "--libs", "tvm-cutlass"]
    flags = shlex.split(subprocess.check_output(query, env=environment, text=True))
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["gcc", *strict, EXAMPLE, *flags, "-o", tmp_path / "example"], check=True)

    def example(*ids):
        command = [tmp_path / "example", bundle / "model", *map(str, ids)]
        libraries = {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '/')}"}
        return subprocess.run(command, env=libraries, capture_output=True, check=False)

    if not gpu_info():
        assert b"Error 6: This needs an NVIDIA GPU" in example(1).stderr
        (tmp_path / "libcuda.so.1").symlink_to(tvm_kernels._stand_in_driver())
    done = example(3, 0, 8)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout == load(folder)([[3, 0, 8]], [[1, 1, 1]])[0].tobytes()
    assert b"Error 3: Input input_ids[0, 1] is 9," in example(3, 9).stderr
