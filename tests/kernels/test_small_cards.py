"""Every build but Hopper's may meet an A10, L4 or RTX card, where a block has 99 KiB."""

import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from tvm.relax import op

from tests.gpu.kernels.test_every_config import with_moments
from tests.support import models
from tests.support.configs import candidates
from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.codegen.toolchain.nvcc import compile_objects
from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.compiling import as_compiled
from tvm_cutlass_byoc.errors import CutlassError
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.kernels import estimates
from tvm_cutlass_byoc.kernels.attention.configs import TiledAttention
from tvm_cutlass_byoc.kernels.gemm.mma import MmaGemm
from tvm_cutlass_byoc.kernels.gemm.tiled import AmpereGemm
from tvm_cutlass_byoc.kernels.rotary.configs import MmaRotaryGemm
from tvm_cutlass_byoc.options import Options
from zoo.encoders import random_encoder
from zoo.programs import program, workloads_of

LIMIT = 101_376


def dense(dtype):
    return workloads_of(program(op.linear, (4096, 768), (3072, 768), dtype=dtype))[0]


def attention(dtype, head):
    return workloads_of(program(op.nn.attention, *[(2, 512, 4, head)] * 3, dtype=dtype))[0]


@pytest.mark.parametrize("sm", [80, 87, 100])
def test_a_build_has_only_the_tiles_of_a_small_card(sm):
    def tiles(workload, sm):
        configs = candidates(workload, Options(sm))
        return [config.to_json() | {"blocks_per_sm": None} for config in configs]

    for workload in (dense("float16"), dense("float64"), attention("float16", 128)):
        assert tiles(workload, sm) == tiles(workload, 86) != []


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "shape"), [("bert", (1, 128)), ("modernbert", (8, 512)), ("qwen3", (1, 64))]
)
def test_a_layer_is_five_launches(name, shape):
    def launches(layers):
        model = random_encoder(name, num_hidden_layers=layers, vocab_size=64)
        built = as_compiled(*from_huggingface(model, *shape), Options(89, tune=False))
        calls = (call.workload for call in built.calls("main"))
        runs = (run for workload in calls for run in built.plans[workload].launches(workload, ()))
        return sum(config.launch_count(workload) for workload, config in runs)

    assert launches(2) - launches(1) == 5


def test_the_choice_follows_the_card():
    """Runs of tiles save finding moments again, but read more of A than a small L2 holds."""

    def chosen(gemm, **card):
        figures = {"rate": 512, "bandwidth": 100, "l2_mib": 48} | card
        return next(iter(estimates(gemm, Options.parse({"sm": 86, "card": figures}))))

    gemm = with_moments(12288, 1024, 4096)
    assert (chosen(gemm).swizzle_size, chosen(gemm, l2_mib=6).swizzle_size) == (1, 8)


@pytest.mark.nvcc
def test_the_largest_tiles_fit_and_a_larger_one_does_not_compile():
    options, sources = Options(80), []
    for workload in (
        attention("float16", 64),
        attention("float16", 256),
        attention("float32", 128),
    ):
        largest = max(candidates(workload, options), key=lambda c: c.queries + 4 * c.keys)
        sources.append(unit_for(workload, largest, options).source)
    gemm = dense("float16")
    largest = next(c for c in candidates(gemm, options) if isinstance(c, AmpereGemm))
    assert all(MmaGemm(*tile).shared_bytes <= LIMIT for tile in MmaRotaryGemm.tiles)
    compile_objects(["\n".join([*sources, unit_for(gemm, largest, options).source])], 80)
    too_large = TiledAttention(128, 128, 1, "ampere")
    with pytest.raises(CutlassError, match="99 KiB"):
        compile_objects([unit_for(attention("float16", 128), too_large, options).source], 80)


@pytest.mark.gpu
def test_an_sm_80_build_of_bert_base_is_right_and_launches_within_the_limit(tmp_path):
    bert = models.tiny_model(hidden=768, heads=12, layers=2)
    inputs = models.sample_inputs(bert, 16, 256)
    model = load(compile_model(*from_huggingface(bert, 16, 256), tmp_path, sm=80, tune=False))
    model(**inputs)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        outputs = model(**inputs)
        torch.cuda.synchronize()
    for found, expected in zip(outputs, models.run_torch(bert, inputs).values(), strict=True):
        assert models.relative_error(found, expected) < 5e-3
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    used = {e["name"]: e["args"]["shared memory"] for e in events if e.get("cat") == "kernel"}
    for family in ("MmaGemm", "AmpereProducts"):
        assert any(family in name and size for name, size in used.items()), used
    assert max(used.values()) <= LIMIT, used
