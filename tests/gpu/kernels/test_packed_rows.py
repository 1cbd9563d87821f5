"""Kernels whose rows the device counts: the GEMM that halves its last wave, and the packing."""

import random

import numpy as np
import pytest

from tests.support import launcher, models
from tests.support.configs import candidates
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.kernels.gemm.hopper import HopperGemm
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.workloads import Gemm, TokenPacking

BATCH, LENGTH = 77, 131
OPTIONS = Options(90, threads=1)


def packed_workloads():
    module = from_huggingface(models.tiny_model(hidden=128), BATCH, LENGTH)
    return models.workloads_in(*module, drop_padding=True)


def sweep(has_moments):
    """A layer after a folded norm or with a residual, and a config for each tile that halves."""
    gemms = [w for w in packed_workloads() if isinstance(w, Gemm) and w.signature.packing]
    gemm = [each for each in gemms if bool(each.moments) == has_moments][-1]
    configs = [c for c in candidates(gemm, OPTIONS) if isinstance(c, HopperGemm)]
    configs = [c for c in configs if c.members(gemm)["kHalvesLastWave"]]
    random.Random(0).shuffle(configs)
    return gemm, [*{(c.tile_m, c.tile_n, c.schedule, c.fuses_moments): c for c in configs}.values()]


@pytest.mark.parametrize("has_moments", [False, True])
def test_a_row_has_the_same_bits_however_many_are_live(has_moments):
    gemm, configs = sweep(has_moments)
    arrays, rows = launcher.random_buffers(gemm), BATCH * LENGTH
    table = arrays[gemm.signature.packing]
    table[0] = rows
    assert launcher.wrong_configs(gemm, configs, OPTIONS, arrays) == {}
    for config, launch in launcher.compiled(gemm, configs, OPTIONS).items():
        table[0] = rows
        whole = launcher.results(gemm, config, launch, arrays)
        for live in (1, 64, 65, 700, 2900, 4400, 5900, 8700):
            table[0] = live
            for number, found in launcher.results(gemm, config, launch, arrays).items():
                end = found.size // rows * live
                assert np.array_equal(found[:end], whole[number][:end]), (str(config), live)


def test_the_packing_ranks_sequences_of_equal_length_in_their_order():
    (packing,) = (each for each in packed_workloads() if isinstance(each, TokenPacking))
    arrays = [np.zeros_like(array) for array in launcher.random_buffers(packing)]
    lengths = np.random.default_rng(0).integers(0, 14, (BATCH, 1)) * 10
    arrays[packing.bias.buffer][:] = np.where(np.arange(LENGTH) < lengths, 0, -np.inf).ravel()
    ((config, launch),) = launcher.compiled(packing, candidates(packing, OPTIONS), OPTIONS).items()
    table = launcher.results(packing, config, launch, arrays)[packing.outputs[0].buffer]
    order = sorted(range(BATCH), key=lambda sequence: -lengths[sequence, 0])
    assert table.tolist() == [lengths.sum(), 0, *lengths.cumsum(), *order]
