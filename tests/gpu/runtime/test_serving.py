"""A loaded model on a real GPU: bad input, streams, threads and memory."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

from tests.support import serving
from tests.support.serving import IDS, MASK, assert_right
from tvm_cutlass_byoc import (
    CutlassError,
    build_cutlass_kernels,
    compile_model,
    load,
    partition_for_cutlass,
    tune_cutlass_kernels,
)
from tvm_cutlass_byoc.backend.library import cuda_target
from tvm_cutlass_byoc.runtime import device


@pytest.fixture(scope="module")
def sm():
    return device.gpu_info().sm


@pytest.fixture(scope="module")
def folder(tmp_path_factory, sm):
    return compile_model(*serving.encoder(), tmp_path_factory.mktemp("model"), sm=sm, tune=False)


@pytest.fixture
def on_gpu():
    def move(tensor):
        """With its strides and its offset."""
        storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).cuda()
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return move


def cuda(*arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


def on_device(*arrays):
    return [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays]


class TestOnGpu(serving.ServingContract):
    def test_gpu_tensors_come_back_as_their_own_kind(self, model):
        hidden = model(*cuda(IDS), MASK).hidden
        assert (type(hidden), hidden.is_cuda) == (torch.Tensor, True)
        outputs = model(*on_device(IDS, MASK))
        assert outputs.hidden.device == tvm.cuda()
        assert_right(outputs, IDS, MASK)

    def test_a_call_follows_the_work_on_the_callers_stream(self, model):
        ids, mask, late = cuda(np.zeros_like(IDS), MASK, IDS)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            ids.copy_(late)
            assert_right(model(ids, mask), IDS, MASK)

    def test_a_bad_value_is_refused_though_the_stream_is_busy(self, model):
        good, bad, mask = cuda(IDS, serving.with_value(IDS, -1), MASK)
        for _ in range(3):
            assert_right(model(good, mask), IDS, MASK)
            torch.cuda._sleep(50_000_000)
            with pytest.raises(CutlassError, match="is -1"):
                model(bad, mask)

    def test_calls_on_two_streams_do_not_overlap(self, model):
        requests = [serving.request(serving.MAX_BATCH, 40, seed) for seed in range(40)]
        inputs, streams, results = (
            [cuda(*r) for r in requests],
            [torch.cuda.Stream() for _ in "ab"],
            [],
        )
        torch.cuda.synchronize()
        for index, tensors in enumerate(inputs):
            with torch.cuda.stream(streams[index % 2]):
                results.append(model(*tensors))
        torch.cuda.synchronize()
        for outputs, arrays in zip(results, requests, strict=True):
            assert_right(outputs, *arrays)

    def test_threads_share_two_models(self, folder):
        local = threading.local()

        def serve(model, inputs):
            if inputs[0].size % 2:
                return model(*inputs)
            with torch.cuda.stream(vars(local).setdefault("stream", torch.cuda.Stream())):
                outputs = model(*cuda(*inputs))
                torch.cuda.current_stream().synchronize()
                return outputs

        self.serve_from_threads(
            [load(folder), load(folder, weights=serving.random_weights(1))], serve
        )

    def test_after_running_out_of_memory_the_next_call_is_right(self, model):
        inputs = cuda(IDS, MASK)
        # A new stream has no cached blocks, and the fraction leaves other processes their memory.
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(1e-9)
            try:
                with pytest.raises(CutlassError, match="out of memory"):
                    model(*inputs)
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
        assert_right(model(*inputs), IDS, MASK)


def test_queued_calls_keep_their_own_inputs(tmp_path, sm):
    x, w = (relax.Var(name, relax.TensorType((64, 64), "float16")) for name in "xw")
    builder = relax.BlockBuilder()
    with builder.function("main", [x, w]):
        with builder.dataflow():
            product = builder.emit_output(relax.op.matmul(x, w))
        builder.emit_func_output(product)
    model = load(compile_model(builder.get(), {}, tmp_path, sm=sm, tune=False))
    pairs = np.random.default_rng(0).integers(-2, 3, (20, 2, 64, 64)).astype("float16")
    requests = [cuda(*pair) for pair in pairs]
    # No value of these needs a check, so no call waits for the GPU.
    torch.cuda._sleep(200_000_000)
    results = [model(*tensors)[0] for tensors in requests]
    np.testing.assert_array_equal(torch.stack(results).cpu().numpy(), pairs[:, 0] @ pairs[:, 1])


def test_a_model_too_large_for_the_gpu_is_refused(folder, tmp_path, sm):
    mod, params = serving.encoder()
    bounds = {"batch": 2**20, "seq": 2**10}
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", bounds)
    with pytest.raises(CutlassError, match="out of memory"):
        load(compile_model(mod, params, tmp_path, sm=sm, tune=False))
    assert_right(load(folder)(*cuda(IDS, MASK)), IDS, MASK)


def test_a_new_thread_is_left_with_no_context(folder):
    def client():
        model = load(folder)
        assert_right(model(IDS, MASK), IDS, MASK)
        del model
        return tuple(map(int, device.driver().cuCtxGetCurrent()))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(client).result() == (0, 0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_another_gpu_leaves_the_callers_device_alone(folder):
    torch.zeros(1, device="cuda:0")
    model = load(folder, device=1)
    assert_right(model(IDS, MASK), IDS, MASK)
    assert torch.cuda.current_device() == 0
    del model
    assert torch.cuda.current_device() == 0


def test_a_call_inside_a_capture_is_refused_and_the_capture_goes_on(folder):
    model, graph = load(folder), torch.cuda.CUDAGraph()
    known, new = cuda(IDS, MASK), cuda(*serving.request(3, 7))
    model(*known)
    gc.collect()
    with torch.cuda.graph(graph):
        doubled = known[0] * 2
        for inputs in (known, new):
            with pytest.raises(CutlassError, match="cannot be captured"):
                model(*inputs)
        result = doubled + 1
    graph.replay()
    np.testing.assert_array_equal(result.cpu().numpy(), 2 * IDS + 1)
    assert_right(model(*new), *serving.request(3, 7))


def test_a_moved_folder_runs_with_tvms_runtime_alone(folder):
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import tvm_cutlass_byoc
print(tvm_cutlass_byoc.load(sys.argv[1])([[3, 4]], [[1, 1]]).hidden.sum(dtype="float32"))
"""
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1", "PATH": ""}
    command, root = [sys.executable, "-c", script, folder], Path(__file__).parents[3]
    printed = subprocess.check_output(command, env=environment, cwd=root, text=True)
    assert float(printed) == serving.expected(np.array([[3, 4]]), np.ones((1, 2))).sum()


def test_plain_tvm_runs_the_library(folder):
    vm = relax.VirtualMachine(tvm.runtime.load_module(folder / "model.so"), tvm.cuda())
    weights = vm["prepare_weights"](*on_device(*serving.random_weights(0).values()))
    hidden, _ = vm["main"](*on_device(IDS, MASK), *weights)
    np.testing.assert_array_equal(hidden.numpy(), serving.expected(IDS, MASK))


def test_the_three_steps(tmp_path, sm):
    mod, count = tune_cutlass_kernels(partition_for_cutlass(*serving.encoder()), sm=sm, tune=False)
    vm = relax.VirtualMachine(build_cutlass_kernels(mod, sm, tmp_path / "compile.so"), tvm.cuda())
    assert count == 2  # The lookup with its mask, and the dense layer.
    np.testing.assert_array_equal(
        vm["main"](*on_device(IDS, MASK))[0].numpy(), serving.expected(IDS, MASK)
    )


def test_tvms_own_pass(tmp_path, sm):
    mod, params = serving.encoder()
    mod = relax.transform.RunCodegen({"cutlass": {"sm": sm}})(partition_for_cutlass(mod))
    with cuda_target(sm) as target:
        tvm.compile(mod, target).export_library(tmp_path / "compile.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module(tmp_path / "compile.so"), tvm.cuda())
    hidden, _ = vm["main"](*on_device(IDS, MASK, *params.values()))
    np.testing.assert_array_equal(hidden.numpy(), serving.expected(IDS, MASK))
