"""Models in files: the Relay fixtures, and ONNX exports of small HuggingFace encoders."""

import functools
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

from tvm_cutlass_byoc.backend.cpu import compile_quickly
from tvm_cutlass_byoc.frontend import from_huggingface, from_onnx, from_relay
from zoo import relay_bert
from zoo.models import relative_error

RELAY = Path(__file__).parents[1] / "tests" / "fixtures" / "relay"
RELAY_PARAMS = {
    "bert_fp32": RELAY / "bert.params",
    "bert_fp16": RELAY / "bert.params",
    "bert_0_19": RELAY / "bert.params",
    "dense_any": RELAY / "dense_any.params",
    "batch_matmul_any": None,
}
EXPORTERS = ("torchscript", "dynamo")
RELAY_SPELLINGS = {"relay-pytorch": relay_bert.FromPyTorch, "relay-onnx": relay_bert.FromOnnx}
WAYS = ("huggingface", *(f"onnx-{exporter}" for exporter in EXPORTERS), *RELAY_SPELLINGS)
_EXPORTS = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Case:
    """An imported model, with inputs and the outputs that its source gives for them."""

    mod: tvm.IRModule
    params: dict
    inputs: dict
    expected: list


def import_by(way, model, inputs, folder, ranges=None, dtype="float16"):
    """A HuggingFace model through one of `WAYS`. Relay takes a `BertModel` alone.

    The sizes are those of `inputs`, unless `ranges` gives one for the batch and one for the tokens.
    """
    shape = next(iter(inputs.values())).shape
    batch, seq = ranges or (shape[0], shape[-1])
    if way == "huggingface":
        return from_huggingface(model, batch, seq, dtype)
    shapes = ranges and dict.fromkeys(inputs, ranges)
    if way in RELAY_SPELLINGS:
        sizes = (None, None) if ranges else shape
        writer = RELAY_SPELLINGS[way](bert_state(model), model.config.num_attention_heads, *sizes)
        return from_relay(*writer.save(folder), shapes, dtype)
    export(model, inputs, folder / "model.onnx", way.removeprefix("onnx-"), dynamic=bool(ranges))
    return from_onnx(folder / "model.onnx", shapes, dtype)


def run(mod, arrays):
    """Run `main` on the CPU, with its arguments taken from `arrays` by name."""
    machine = relax.VirtualMachine(compile_quickly(mod), tvm.cpu())
    result = machine["main"](*(tvm.runtime.tensor(arrays[p.name]) for p in mod["main"].params))
    return [x.numpy() for x in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]


def worst_error(actual, expected):
    """The worst L2 error over the outputs."""
    return np.max([relative_error(*pair) for pair in zip(actual, expected, strict=True)])


def relay_case(name="bert_fp32", **options):
    saved = np.load(RELAY / f"{name}.npz")
    return Case(
        *from_relay(RELAY / f"{name}.json.gz", RELAY_PARAMS[name], **options),
        inputs={key.removeprefix("in_"): saved[key] for key in saved if key.startswith("in_")},
        expected=[saved[key] for key in sorted(saved) if key.startswith("out_")],
    )


def onnx_case(
    exporter, architecture="BertModel", attention="sdpa", opset=None, dynamic=True, **options
):
    """`options` go to `from_onnx`. A dynamic export has the axes `batch` and `seq`."""
    path = onnx_export(exporter, architecture, attention, opset, dynamic)
    inputs = token_inputs(architecture, *((3, 11) if dynamic else (2, 16)))
    return Case(*from_onnx(path, **options), inputs, onnxruntime_outputs(path, inputs))


def quantize_dense_layers(path, inputs, quantizes_results=False, **options):
    """Rewrites an ONNX file as onnxruntime's QDQ in int8, with a scale for each weight column."""
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter([inputs]), None)

    graph = onnx.load(path).graph
    weights = {tensor.name for tensor in graph.initializer}
    layers = [n.name for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    extra = {
        "ActivationSymmetric": True,
        "OpTypesToExcludeOutputQuantization": [] if quantizes_results else ["MatMul"],
    }
    options = {"per_channel": True, "nodes_to_quantize": layers, "extra_options": extra} | options
    quantization.quantize_static(path, path, Reader(), op_types_to_quantize=["MatMul"], **options)


def onnxruntime_outputs(path, inputs):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, inputs)


def torch_outputs(model, inputs):
    import torch

    outputs = model(**{name: torch.from_numpy(array) for name, array in inputs.items()})
    return [output.numpy() for output in outputs.to_tuple()]


def bert_state(model):
    return {name: weight.numpy() for name, weight in model.state_dict().items()}


def token_inputs(architecture, batch, seq):
    """The last row is padded."""
    random = np.random.default_rng(0)
    inputs = {
        "input_ids": random.integers(2, 100, (batch, seq)),
        "attention_mask": np.ones((batch, seq), "int64"),
    }
    inputs["attention_mask"][-1, seq // 2 + 1 :] = 0
    if architecture.startswith("Bert"):
        inputs["token_type_ids"] = random.integers(0, 2, (batch, seq))
    return inputs


def tiny_encoder(architecture, attention="sdpa", layers=2):
    """Biases and gains are perturbed: at their initial 0 and 1, they would hide faults."""
    import torch
    import transformers

    kind = getattr(transformers, architecture)
    config = kind.config_class(
        vocab_size=100,
        hidden_size=64,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=64,
        intermediate_size=128,
        hidden_dim=128,
        attn_implementation=attention,
    )
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return model


@functools.cache
def onnx_export(exporter, architecture="BertModel", attention="sdpa", opset=None, dynamic=True):
    path = Path(_EXPORTS.name) / f"{exporter}-{architecture}-{attention}-{opset}-{dynamic}.onnx"
    inputs = token_inputs(architecture, 2, 16)
    export(tiny_encoder(architecture, attention), inputs, path, exporter, opset, dynamic)
    return path


def export(model, inputs, path, exporter, opset=None, dynamic=True):
    import torch

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return self.model(**dict(zip(inputs, tensors, strict=True))).to_tuple()

    tensors = tuple(map(torch.from_numpy, inputs.values()))
    axes = {0: "batch", 1: "seq"}
    options = {"dynamo": exporter == "dynamo", "opset_version": opset, "verbose": False}
    if dynamic and exporter == "dynamo":
        options["dynamic_shapes"] = ((axes,) * len(inputs),)
    elif dynamic:
        options["dynamic_axes"] = dict.fromkeys(inputs, axes)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Positional().eval(),
            tensors,
            path,
            input_names=list(inputs),
            output_names=list(model(**dict(zip(inputs, tensors, strict=True)))),
            **options,
        )
