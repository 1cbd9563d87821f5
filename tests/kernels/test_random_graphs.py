"""Random graphs through every stage of `compile_model`, against an independent float64."""

import pytest

from tests.support import models
from tests.support.random_graphs import random_case, swept_case
from tvm_cutlass_byoc import partition_for_cutlass
from tvm_cutlass_byoc.patterns import regions
from zoo import programs

LIMITS = {"float32": 2e-5, "float16": 1e-2}
SEEDS, GPU_SEEDS = range(40), range(4)


def check(serve, seed):
    dtype = "float32" if seed % 4 == 3 else "float16"
    mod, params, inputs, expected = random_case(seed, dtype)
    for found, values in zip(serve(mod, params)(**inputs), expected, strict=True):
        assert models.relative_error(found, values) < LIMITS[dtype]


@pytest.mark.parametrize("seed", SEEDS[len(GPU_SEEDS) :])
def test_the_stages_keep_a_graphs_values(seed):
    check(models.serve_on_cpu, seed)


@pytest.mark.parametrize("seed", GPU_SEEDS)
def test_a_built_graph_keeps_its_values(serve, seed):
    check(serve, seed)


def check_sweep(monkeypatch, run, seeds, dtype):
    monkeypatch.setattr(regions, "SMALL", 0)
    mod, call = swept_case(seeds, dtype)
    machine = run(partition_for_cutlass(mod))
    for batch in 5, 0:
        arrays, expected = call(batch)
        for found, values in zip(machine(*arrays), expected, strict=True):
            assert found.shape == values.shape
            assert not values.any() or models.relative_error(found, values) < LIMITS[dtype]


def test_the_sweep_keeps_a_graphs_values(monkeypatch):
    check_sweep(monkeypatch, programs.with_references, range(20), "float32")


@pytest.mark.gpu
@pytest.mark.parametrize(("sm", "seeds"), [(90, range(10)), (80, range(10, 20))])
def test_a_swept_graph_keeps_its_values(monkeypatch, sm, seeds):
    options = {"sm": 80} if sm == 80 else {}
    check_sweep(monkeypatch, lambda mod: programs.on_gpu(mod, **options), seeds, "float16")
