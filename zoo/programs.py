"""Small Relax programs, written as Python functions over named tensors, and ways to run them."""

import numpy as np
import tvm
from tvm import relax

from tvm_cutlass_byoc import partition_for_cutlass
from tvm_cutlass_byoc.backend import library
from tvm_cutlass_byoc.backend.cpu import QUICK_LLVM
from tvm_cutlass_byoc.backend.outlining import from_partitions
from tvm_cutlass_byoc.backend.partitions import partitions, read_workload
from tvm_cutlass_byoc.backend.reference import serve_with_numpy
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.runtime.device import gpu_info
from tvm_cutlass_byoc.workloads.dtypes import DTYPES


def program(body, *shapes, dtype="float16", bounds=None, num_input=None):
    """`main` computes `body(*tensors)`. A shape may hold names, and may end with its own dtype."""
    symbols = {}

    def dimension(size):
        is_name = isinstance(size, str)
        return symbols.setdefault(size, tvm.tirx.Var(size, "int64")) if is_name else size

    tensors = []
    for number, shape in enumerate(shapes):
        *sizes, own = shape if shape and shape[-1] in DTYPES else (*shape, dtype)
        tensors.append(relax.Var(f"x{number}", relax.TensorType([*map(dimension, sizes)], own)))
    attributes = {} if num_input is None else {"num_input": num_input}
    if bounds:
        attributes["tir_var_lower_bound"] = {name: low for name, (low, _) in bounds.items()}
        attributes["tir_var_upper_bound"] = {name: high for name, (_, high) in bounds.items()}
    builder = relax.BlockBuilder()
    with builder.function("main", tensors, attributes):
        with builder.dataflow():
            result = body(*tensors)
            output = builder.emit_output(relax.Tuple(result) if type(result) is tuple else result)
        builder.emit_func_output(output)
    return builder.get()


def workloads_of(mod):
    return [read_workload(function) for _, function in partitions(partition_for_cutlass(mod))]


class Runner:
    """Calls a partitioned module with NumPy arrays."""

    def __init__(self, mod, executable, device):
        self.machine, self.device = relax.VirtualMachine(executable, device), device
        self.dtypes = [DTYPES[str(p.ty.dtype)].numpy for p in mod["main"].params]

    def tensors(self, *arrays):
        pairs = zip(arrays, self.dtypes, strict=True)
        return [tvm.runtime.tensor(np.asarray(a, t, order="C"), self.device) for a, t in pairs]

    def __call__(self, *arrays):
        result = self.machine["main"](*self.tensors(*arrays))
        if isinstance(result, tvm.runtime.Tensor):
            return result.numpy().astype("float64")
        return [each.numpy().astype("float64") for each in result]


def with_references(mod, **_options):
    """Each partition is served by its workload's NumPy reference."""
    served = serve_with_numpy(from_partitions(mod, Options(90)))
    return Runner(mod, tvm.compile(served, QUICK_LLVM), tvm.cpu())


def build(mod, sm=90, **options):
    offloaded = relax.transform.RunCodegen({"cutlass": {"sm": sm, **options}})(mod)
    return tvm.runtime.Executable(library.build_executable(offloaded, sm).mod)


def on_gpu(mod, **options):
    return Runner(mod, build(mod, **{"sm": gpu_info().sm, **options}).jit(), tvm.cuda())


def random_array(random, shape, dtype, scale=1):
    """Normal values that `dtype` holds exactly, in float64."""
    return (
        np.asarray(scale * random.standard_normal(shape)).astype(DTYPES[dtype].numpy).astype(float)
    )


def assert_close(found, expected, dtype):
    """Within a few roundings to `dtype`, element by element."""
    error = {"bfloat16": 2e-2, "float16": 2.5e-3, "float32": 1e-5, "float64": 1e-12}[dtype]
    assert found.shape == np.shape(expected)
    typical = np.sqrt(np.mean(np.square(expected)))
    np.testing.assert_allclose(found, expected, rtol=error, atol=error * max(typical, 0.1))
