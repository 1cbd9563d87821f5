"""The seconds that importing and partitioning take as a BERT gets deeper. Needs no GPU."""

import tempfile
import time
from pathlib import Path

from tvm_cutlass_byoc import num_cutlass_partitions, partition_for_cutlass
from tvm_cutlass_byoc.frontend import from_huggingface, from_onnx, from_relay
from zoo import models, relay_bert, saved_models

DEPTHS = (24, 240)
RANGES = (1, 8), (1, 128)


def importers(layers, folder):
    """Layers are narrow, so that the graph's size is timed and not the copying of weights."""
    model = models.tiny_model(layers=layers)
    inputs = models.sample_inputs(model, 2, 16)
    shapes = dict.fromkeys(inputs, RANGES)
    saved_models.export(model, inputs, folder / "model.onnx", "torchscript")
    files = relay_bert.FromOnnx(saved_models.bert_state(model), 2, None, None).save(folder)
    return {
        "HuggingFace": lambda: from_huggingface(model, *RANGES),
        "ONNX": lambda: from_onnx(folder / "model.onnx", shapes, "float16"),
        "Relay": lambda: from_relay(*files, shapes, "float16"),
    }


if __name__ == "__main__":
    for layers in DEPTHS:
        with tempfile.TemporaryDirectory() as scratch:
            for name, importer in importers(layers, Path(scratch)).items():
                start = time.perf_counter()
                calls = num_cutlass_partitions(partition_for_cutlass(*importer()))
                seconds = time.perf_counter() - start
                print(f"{name}, {layers} layers: {seconds:.1f} s, {calls} calls", flush=True)
