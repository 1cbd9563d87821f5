"""What `doctor --report` adds: each family's GEMM, and a small BERT, timed on the user's card."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import closing

import numpy as np
from tvm.relax import op

from ..codegen.toolchain import cache
from ..codegen.units import unit_for
from ..compiling import as_compiled
from ..errors import CutlassError
from ..gpus import GPUS
from ..kernels import best_of_each_family, estimates, fallback, on_trial
from ..options import Options
from ..pipeline import compile_model
from ..profiler.libraries import Libraries
from ..profiler.timer import KernelTimer
from ..runtime.model import load
from . import probes

Finding = tuple[bool, str]
# No size fills a tile, so every edge is tried.
_DENSE = probes.Probe(
    "dense", "float16", lambda x, w, b: op.linear(x, w, b), [(4000, 1032), (3080, 1032), (3080,)]
)
_BERT = {"num_hidden_layers": 4, "vocab_size": 1000}
_SHAPES = (1, 128), (32, 384)
_MOST_ERROR = 1e-2


def gemms(sm: int) -> Iterator[Finding]:
    """The config that the cost model expects most of in each family, and every one on trial."""
    options = Options.parse({"sm": sm, "collectives": bool(GPUS[sm].own_target)})
    mod, _, weights = probes.model_of([_DENSE])
    (call,) = as_compiled(mod, weights, options, before="choose_kernels").calls("main")
    gemm, plainest = call.workload, fallback(call.workload, options)
    configs = [*best_of_each_family(estimates(gemm, options)), *on_trial(gemm, options)]
    with cache.using():
        libraries = Libraries(options)
        libraries.add(unit_for(gemm, config, options) for config in (*configs, plainest))
        with closing(KernelTimer(options, libraries)) as timer:
            faults = timer.faults(gemm, (), configs, plainest)
            seconds = timer.time_alone(gemm, (), [c for c in configs if c not in faults])
    for config in configs:
        found = faults.get(config) or f"{gemm.flops / seconds[config] / 1e12:.0f} TFLOP/s"
        yield config not in faults, f"{config}: {found}"


def bert(sm: int) -> Iterator[Finding]:
    """Four layers of BERT-base in fp16, untuned, beside PyTorch in a CUDA graph."""
    import torch
    import transformers

    from ..frontend import from_huggingface
    from .bench import engines
    from .bench.measure import relative_errors, time_interleaved

    if not torch.cuda.is_available():
        raise CutlassError("This PyTorch was built without CUDA, so there is no peer to time.")
    model = transformers.BertModel(transformers.BertConfig(**_BERT)).eval()
    for shape in _SHAPES:
        tokens = np.random.default_rng(0).integers(1, _BERT["vocab_size"], shape)
        inputs = engines.on_gpu({"input_ids": tokens, "attention_mask": np.ones_like(tokens)})
        with tempfile.TemporaryDirectory() as folder:
            mod, params = from_huggingface(model, *shape)
            built = load(compile_model(mod, params, folder, sm, tune=False, check=False))
        runs: dict[str, engines.Engine] = {
            "ours": functools.partial(built, **inputs),
            "eager": engines.in_cuda_graph(engines.torch_eager(model, inputs, "float16")),
            "torch.compile": engines.torch_compile(model, inputs, "float16"),
        }
        exact = engines.torch_eager(model, inputs, "float32")()
        (error,) = relative_errors([runs["ours"]()[0]], exact[:1])
        times = ", ".join(f"{k} {t.median_ms:.3f} ms" for k, t in time_interleaved(runs).items())
        yield error <= _MOST_ERROR, f"{shape[0]}x{shape[1]}: {times}; an error of {error:.0e}"
