"""The ways to run one model on fixed inputs. Each is a function that returns the outputs."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm
import tvm_ffi
from tvm import relax

from ...runtime.device import load_tvm_cuda
from ...runtime.library import open_library

Engine = Callable[[], Sequence[Any]]
Inputs = Mapping[str, torch.Tensor]


def on_gpu(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_dlpack(tvm.runtime.tensor(x)).cuda() for name, x in arrays.items()}


def torch_eager(module: torch.nn.Module, inputs: Inputs, dtype: str) -> Engine:
    return functools.partial(_forward, *_converted(module, inputs, dtype))


def torch_compile(
    module: torch.nn.Module, inputs: Inputs, dtype: str, mode: str | None = None
) -> Engine:
    """With freezing and cuDNN's search, in a CUDA graph. Each replay reads integer `inputs`."""
    import torch._inductor.config

    module, inputs = _converted(module, inputs, dtype)
    # Dynamo reads this setting too, so passing it as an option of torch.compile is not enough.
    with (
        torch._inductor.config.patch(freezing=True),
        torch.backends.cudnn.flags(enabled=True, benchmark=True),
    ):
        return in_cuda_graph(
            functools.partial(_forward, torch.compile(module, dynamic=False, mode=mode), inputs)
        )


def tvm_in_graph(path: Path, weights: Iterable[np.ndarray], inputs: Inputs) -> Engine:
    """A library with `prepare_weights` and `main` on TVM's own VM, as one bare CUDA graph."""
    load_tvm_cuda()
    gpu = tvm.cuda()
    vm = relax.VirtualMachine(open_library(path), gpu)
    prepared = vm["prepare_weights"](*(tvm.runtime.tensor(weight, gpu) for weight in weights))
    arguments = [*map(tvm_ffi.from_dlpack, inputs.values()), *(prepared or ())]
    main = keeping_storage(vm)

    def run() -> Sequence[Any]:
        with tvm_ffi.use_raw_stream(gpu, torch.cuda.current_stream().cuda_stream):
            result = main(*arguments)
        return [result] if isinstance(result, tvm_ffi.Tensor) else list(result)

    return keeping_scratch(lambda: in_cuda_graph(run))


def keeping_storage(vm: relax.VirtualMachine) -> Callable[..., Any]:
    """`main`, which keeps the memory of its last call out of the process's pool.

    A graph of that call writes there at each replay, so no other engine may be given it.
    """
    storages: list[Any] = []

    def keep(_: Any, symbol: str, is_before: bool, result: Any, *_arguments: Any) -> None:
        if symbol == "vm.builtin.alloc_storage" and not is_before:
            storages.append(result)

    def main(*arguments: Any) -> Any:
        storages.clear()
        return vm["main"](*arguments)

    vm.set_instrument(keep)
    return main


def keeping_scratch(capture: Callable[[], Engine]) -> Engine:
    """Captures on a thread of its own, which lasts as long as the engine.

    TVM's kernels take scratch from a pool of the thread, which frees a page to make a larger one.
    """
    thread = ThreadPoolExecutor(1)
    engine = thread.submit(capture).result()

    def replay(owner_of_the_scratch: ThreadPoolExecutor = thread) -> Sequence[Any]:
        return engine()

    return replay


def _converted(module: torch.nn.Module, inputs: Inputs, dtype: str) -> tuple[Any, Inputs]:
    kind = getattr(torch, dtype)
    tensors = {name: x.to(kind) if x.is_floating_point() else x for name, x in inputs.items()}
    return copy.deepcopy(module).cuda().to(kind).requires_grad_(False), tensors


def _forward(module: Any, inputs: Inputs) -> Sequence[Any]:
    with torch.no_grad():
        return torch.utils._pytree.tree_leaves(module(**inputs, return_dict=True))


def in_cuda_graph(run: Engine) -> Engine:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        outputs = run()

    def replay(owner_of_the_weights: Engine = run) -> Sequence[Any]:
        graph.replay()
        return outputs

    return replay
