"""Compiles a real ONNX export of MiniLM, for any batch up to 32 and any length up to 256."""

import huggingface_hub
import transformers
import tvm

from tvm_cutlass_byoc import compile_model, explain, load, partition_for_cutlass
from tvm_cutlass_byoc.frontend import from_onnx

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A man is eating bread.", "Someone has a sandwich for lunch."]

path = huggingface_hub.hf_hub_download(NAME, "onnx/model.onnx")
mod, params = from_onnx(path, shapes={"input_ids": [(1, 32), (1, 256)]}, dtype="float16")
print(explain(partition_for_cutlass(mod, params)))
folder = compile_model(mod, params, "out/minilm-onnx", tune=False)

if tvm.cuda().exist:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    print(load(folder)(**tokenizer(SENTENCES, padding=True, return_tensors="np")))
else:
    print(f"Compiled {folder}. There is no GPU, so no kernel ran.")
