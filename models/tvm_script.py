"""A TVM script with one more line: TVM's importer, our pass, `tvm.compile` and the VM."""

import numpy as np
import torch
import tvm
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

from tvm_cutlass_byoc import explain
from tvm_cutlass_byoc.transform import PartitionForCutlass

layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)
model, x = torch.nn.Sequential(layer).eval(), torch.randn(8, 128, 256)
mod = from_exported_program(torch.export.export(model, (x,)))

gpu = tvm.cuda()
sm = int(gpu.compute_version.replace(".", "")) if gpu.exist else 90
mod = tvm.transform.Sequential([relax.transform.ToMixedPrecision(), PartitionForCutlass()])(mod)
print(explain(mod))
mod = relax.transform.RunCodegen({"cutlass": {"sm": sm}})(mod)
target = tvm.target.Target({"kind": "cuda", "arch": f"sm_{sm}"}, host="llvm")
executable = tvm.compile(mod, target)

if gpu.exist:
    (found,) = relax.VirtualMachine(executable, gpu)["main"](tvm.runtime.tensor(x.numpy(), gpu))
    expected = model(x).detach().numpy()
    error = np.linalg.norm(found.numpy() - expected) / np.linalg.norm(expected)
    print(f"Relative error against PyTorch: {error:.1e}")
else:
    print("Compiled. There is no GPU, so no kernel ran.")
