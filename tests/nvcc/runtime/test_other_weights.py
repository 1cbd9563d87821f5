"""`load(weights=)` gives the other model's outputs, or names what the build holds of its own."""

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from tests.released import convolution
from tests.support import sentences
from tests.support.models import relative_error
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.frontend import from_huggingface, from_onnx, from_torch
from tvm_cutlass_byoc.runtime.manifest import TensorSpec
from tvm_cutlass_byoc.runtime.other_weights import fit_weights

pytestmark = pytest.mark.usefixtures("device")


class Stateful(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.layers = convolution.module(seed)
        self.register_buffer("offsets", torch.full((8, 4, 4), seed / 2 + 0.25))
        self.register_buffer("temperature", torch.tensor(2.0))
        self.register_buffer("order", torch.arange(8).repeat(2), persistent=False)
        self.gains = torch.ones(4) * 1.5

    def forward(self, x):
        return ((self.layers(x) + self.offsets) * self.gains / self.temperature)[:, self.order]


def imported(module):
    return from_torch(module, (convolution.request(),), dtype="float16")


@pytest.fixture(scope="module")
def stateful(device, tmp_path_factory):
    return compile_model(*imported(Stateful(0)), tmp_path_factory.mktemp("stateful"), tune=False)


def test_statistics_and_other_buffers_come_with_the_weights(stateful, tmp_path):
    other, x = Stateful(1), convolution.request()
    save_file(other.state_dict(), tmp_path / "other.safetensors")
    for weights in (imported(other)[1], tmp_path / "other.safetensors"):
        assert relative_error(load(stateful, weights=weights)(x.numpy())[0], other(x)) < 1e-3


@pytest.mark.parametrize("name", ["temperature", "order", "gains"])
def test_another_constant_is_refused(stateful, tmp_path, name):
    getattr(other := Stateful(1), name).view(-1)[0] += 1
    with pytest.raises(CutlassError, match=f"holds another {name} as a constant"):
        load(stateful, weights=imported(other)[1])
    if name in other.state_dict():
        save_file(other.state_dict(), tmp_path / "other.safetensors")
        with pytest.raises(CutlassError, match=name):
            load(stateful, weights=tmp_path / "other.safetensors")


def test_the_scale_of_quantized_onnx_weights_is_not_kept_for_others(tmp_path):
    def model(scale, value):
        text = f"""<ir_version: 8, opset_import: ["": 17]>
            layer (float[1, 2] x) => (float[1, 2] y)
            <int8[2, 2] q = {{{value}, 0, 0, 1}}, float step = {{{scale}}}>
            {{ w = DequantizeLinear(q, step) y = MatMul(x, w) }}"""
        onnx.save(onnx.parser.parse_model(text), tmp_path / "layer.onnx")
        return from_onnx(tmp_path / "layer.onnx")

    folder = compile_model(*model(0.5, 1), tmp_path / "out", tune=False)
    assert load(folder, weights=model(0.5, 6)[1])([[1, 1]])[0].tolist() == [[3, 0.5]]
    with pytest.raises(CutlassError, match="another step"):
        load(folder, weights=model(0.25, 6)[1])
    with pytest.raises(CutlassError, match="scales of its own quantized weights"):
        load(folder, weights=dict(model(0.25, 6)[1]))


def test_a_transformers_file_without_its_dense_layer_is_refused(tmp_path):
    sentences.embedder(tmp_path / "source").save(str(saved := tmp_path / "saved"))
    mod, params = from_huggingface(saved, 1, 8, outputs=["sentence_embedding"])
    folder = compile_model(mod, params, tmp_path / "out", tune=False)
    with pytest.raises(CutlassError, match=r"lacks sentence_head.*from_huggingface"):
        load(folder, weights=saved / "model.safetensors")


def test_scales_in_fp8_are_neither_guessed_nor_kept_for_other_weights_or_inputs(tmp_path):
    torch.manual_seed(0)
    layers = (each for _ in range(4) for each in (torch.nn.Linear(64, 64), torch.nn.ReLU()))
    module, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.rand(32, 64) * 2000
    mod, params = from_torch(module, (x,), dtype="float16")
    options = {"quantize": "float8", "tune": False}
    with pytest.raises(CutlassError, match=r"input 'input' is.*calibration"):
        compile_model(mod, params, tmp_path, **options)
    compile_model(mod, params, tmp_path, calibration=[{"input": x.numpy()}], **options)
    model = load(tmp_path, weights=params)
    assert 0.005 < relative_error(model(x.numpy() * 1.5)[0], module(x * 1.5)) < 0.15
    with pytest.raises(CutlassError, match="input 'input' held a value past"):
        model(x.numpy() * 10)
    with pytest.raises(CutlassError, match="scales in fp8"):
        load(tmp_path, weights=params | {"0.weight": params["0.weight"] * 10})


@pytest.mark.parametrize("extra", ["dense.bias", "layer.0.query_norm.weight", "bn.running_var"])
def test_a_weight_that_would_change_a_layer_is_not_left_unused(extra):
    specs = [TensorSpec(name, "float32", (2,)) for name in ("dense.weight", "layer.0.query.weight")]
    given = {name: np.ones(2, "float32") for name in (extra, *(spec.name for spec in specs))}
    with pytest.raises(CutlassError, match=extra):
        fit_weights(specs, given, "a file")
