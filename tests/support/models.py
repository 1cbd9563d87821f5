"""The sample models, and ways to run and compare their modules."""

import copy
from collections import Counter

import numpy as np
import torch
import tvm
from tvm import relax

from tvm_cutlass_byoc import partition_for_cutlass
from tvm_cutlass_byoc.backend.calls import with_external_calls
from tvm_cutlass_byoc.backend.cpu import compile_quickly
from tvm_cutlass_byoc.backend.lowering import tvm_launches
from tvm_cutlass_byoc.backend.outlining import from_partitions
from tvm_cutlass_byoc.backend.widening import widen
from tvm_cutlass_byoc.compiling import as_compiled, simulate
from tvm_cutlass_byoc.options import Options
from zoo.models import (  # noqa: F401
    FAMILIES,
    MIXTURES,
    OTHER_FAMILIES,
    PAD,
    VOCABULARY,
    perturb,
    relative_error,
    run_torch,
    sample_inputs,
    tiny_model,
)


def build_llvm(mod):
    """A function from NumPy values by parameter name to a list of NumPy outputs."""
    machine = relax.VirtualMachine(compile_quickly(widen(mod)), tvm.cpu())

    def run(values):
        arrays = [
            np.asarray(values[p.name], str(p.ty.dtype), order="C") for p in mod["main"].params
        ]
        result = machine["main"](*map(tvm.runtime.tensor, arrays))
        results = [result] if isinstance(result, tvm.runtime.Tensor) else result
        return [each.numpy() for each in results]

    return run


def run_llvm(mod, values):
    return build_llvm(mod)(values)


def serve_on_cpu(mod, params, drop_padding=False):
    """Like a loaded model, from named inputs to outputs, with NumPy in place of each kernel."""
    return simulate(mod, params, Options(90, tune=False), drop_padding)


def compiled(mod, params, drop_padding=False, before=None, **options):
    """The program that `compile_model` builds for an H100, with no timing."""
    options = Options(**{"sm": 90, "tune": False, **options})
    return as_compiled(mod, params, options, drop_padding, before)


def workloads_in(mod, params, **options):
    """Those of one call of the compiled model, in order."""
    program = compiled(mod, params, before="choose_kernels", **options)
    return [call.workload for call in program.calls("main")]


def kernels_of(mod, params, **options):
    """What one call runs, in order: each workload's label, or `tvm:` and a kernel of TVM's."""
    return _kernels(compiled(mod, params, before="choose_kernels", **options))


def kernels_of_a_script(mod, params):
    return _kernels(from_partitions(partition_for_cutlass(mod, params), Options(90)))


def _kernels(program):
    lowered, workloads = with_external_calls(program)
    if "prepare_weights" in lowered:
        del lowered["prepare_weights"]
    parts = {symbol: each.parts or [each] for symbol, each in workloads.items()}
    labels = {symbol: [part.label for part in each] for symbol, each in parts.items()}
    names = tvm_launches(lowered)["main"]
    return [label for name in names for label in labels.get(name, [f"tvm:{name}"])]


def errors_beside_torch(run, model, requests, dtype="float16", device="cpu"):
    """For each output: the error of `run`, and that of PyTorch in `dtype`, both against fp32.

    The requests are pooled, because the ratio of two errors over a few logits is mostly chance.
    """
    narrow = copy.deepcopy(model).to(device, getattr(torch, dtype))
    exact = [run_torch(model, inputs) for inputs in requests]
    theirs = [run_torch(narrow, inputs).values() for inputs in requests]
    ours = [run(**inputs) for inputs in requests]

    def pooled(results):
        return [np.concatenate([np.ravel(x) for x in xs]) for xs in zip(*results, strict=True)]

    assert [x.shape for x in ours[0]] == [x.shape for x in exact[0].values()]
    columns = exact[0], pooled(ours), pooled(theirs), pooled(each.values() for each in exact)
    return {
        name: (relative_error(found, expected), relative_error(peer, expected))
        for name, found, peer, expected in zip(*columns, strict=True)
    }


def count_ops(mod):
    """How often `main` calls each op, by its name without `relax.`."""
    values = (b.value for block in mod["main"].body.blocks for b in block.bindings)
    calls = (v.op for v in values if isinstance(v, relax.Call) and isinstance(v.op, tvm.ir.Op))
    return Counter(op.name.removeprefix("relax.") for op in calls)
