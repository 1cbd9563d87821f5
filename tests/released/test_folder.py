"""A compiled folder of format 1."""

import platform

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from safetensors.numpy import load_file

from tests.released import convolution, encoder
from tests.support import serving
from tests.support.mock_gpu import DRIVER, control, mock_gpu
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.cli import main, text
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.runtime.manifest import Manifest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they hold x86 code")


@pytest.mark.gpu
def test_it_runs(released):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    model = load(released / "sm_90")
    for shape in [(1, 1), (3, 17), (3, 17), (encoder.MAX_BATCH, encoder.MAX_SEQ)]:
        ids = encoder.request(*shape)
        on_gpu = model(torch.from_numpy(ids).cuda()).hidden.cpu().numpy()
        for found in (model(input_ids=ids).hidden, on_gpu):
            np.testing.assert_allclose(found, encoder.expected(ids), atol=1e-2, rtol=1e-2)
    with pytest.raises(CutlassError, match="is 20,"):
        model([[1, encoder.VOCABULARY]])


@pytest.mark.gpu
def test_it_serves_cupy_on_its_own_stream(released):
    cupy = pytest.importorskip("cupy")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    model, ids = load(released / "sm_90"), encoder.request(2, 9)
    with cupy.cuda.Stream(non_blocking=True):
        found = model(cupy.asarray(ids)).hidden.get()
    np.testing.assert_allclose(found, encoder.expected(ids), atol=1e-2, rtol=1e-2)


@pytest.mark.skipif(tvm.cuda().exist, reason="test_it_runs goes further")
def test_only_the_gpu_is_missing(released):
    with pytest.raises(CutlassError, match="needs an NVIDIA GPU"):
        load(released / "sm_90")


def test_its_session_is_still_understood(released):
    class OtherLibrary:
        def __init__(self, array):
            tensor = control(released / "mock", "on_gpu")(tvm_ffi.from_dlpack(array))
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    w = load_file(released / "mock/weights.safetensors")
    with mock_gpu():
        model = load(released / "mock")
        for ids in (encoder.request(2, 5), encoder.request(6, 48)):
            expected = w["table"][ids] @ np.hstack([w["left"], w["right"]]) + w["bias"]
            mask, waits = np.ones_like(ids), len(DRIVER.synchronized)
            for given in (ids, torch.from_numpy(ids), OtherLibrary(ids)):
                found = model(given, attention_mask=mask).hidden
                np.testing.assert_array_equal(np.from_dlpack(found), np.maximum(expected, 0))
            assert len(DRIVER.synchronized) == waits + 1
        with pytest.raises(CutlassError, match=r"input_ids\[0, 1\] is 100,"):
            model([[0, 100]], [[1, 1]])
        model.synchronize()
        doubled = load(
            released / "mock", weights=w | {"table": 2 * w["table"], "bias": 2 * w["bias"]}
        )
        np.testing.assert_array_equal(doubled(ids, mask).hidden, 2 * np.maximum(expected, 0))


def test_its_later_session_is_still_understood(released):
    x = convolution.request()
    with mock_gpu():
        model = load(released / "mock_convolution")
        np.testing.assert_allclose(model(x)[0], convolution.module()(x), atol=2e-3)
        model.synchronize()
        with pytest.warns(RuntimeWarning, match="Compile the model again"):
            model(x * 1e5)


def test_it_refuses_weights_that_would_outdate_its_batch_norm(released):
    folder, other = released / "mock_convolution", convolution.module(seed=1)
    _, params = from_torch(other, (convolution.request(),), dtype="float16")
    with mock_gpu():
        with pytest.raises(CutlassError, match="running_mean"):
            load(folder, weights=params)
        with pytest.raises(CutlassError, match="statistics of its own batch norms"):
            load(folder, weights={name: params[name] for name, _ in other.named_parameters()})
        load(folder, weights=load_file(folder / "weights.safetensors"))


@pytest.mark.nvcc
def test_it_is_compiled_again_in_place(released):
    folder = released / "sm_90"
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/tokenizer.json").write_text("mine")
    with mock_gpu():
        compile_model(*serving.encoder(), folder, 90, tune=False)
        serving.assert_right(load(folder)(serving.IDS, serving.MASK), serving.IDS, serving.MASK)
    assert (folder / "tokenizer/tokenizer.json").read_text() == "mine"
    with pytest.raises(CutlassError, match="has no tokenizer"):
        text.tokenize(["a text"], folder, Manifest.read(folder))


def test_export_asks_for_a_new_compile(released, capsys):
    assert main(["export", str(released / "sm_90"), "-o", str(released / "bundle")]) == 2
    assert "Compile it again" in capsys.readouterr().err
    assert not (released / "bundle").exists()
