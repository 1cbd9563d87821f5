"""Compiles a BERT that was saved from Relay: python models/relay_bert.py [MODULE.json PARAMS]

In a TVM that still has Relay, the two files are written by:

    mod, params = relay.frontend.from_pytorch(traced_bert, input_shapes)
    Path("bert.json").write_text(tvm.ir.save_json(mod))
    Path("bert.params").write_bytes(relay.save_param_dict(params))
"""

import sys
from pathlib import Path

import numpy as np
import tvm

from tvm_cutlass_byoc import compile_model, explain, load, partition_for_cutlass
from tvm_cutlass_byoc.frontend import from_relay

SAMPLES = Path(__file__).parents[1] / "tests/fixtures/relay"

files = sys.argv[1:] or [SAMPLES / "bert_fp32.json.gz", SAMPLES / "bert.params"]
mod, params = from_relay(*files, dtype="float16")
print(explain(partition_for_cutlass(mod, params)))
folder = compile_model(mod, params, "out/relay-bert", tune=False)

if tvm.cuda().exist:
    inputs = [var for var in mod["main"].params if var.name not in params]
    print(load(folder)(*(np.ones([*map(int, var.ty.shape)], "int64") for var in inputs)))
else:
    print(f"Compiled {folder}. There is no GPU, so no kernel ran.")
