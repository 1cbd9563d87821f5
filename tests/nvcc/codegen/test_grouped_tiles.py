"""The walk over a grouped GEMM's tiles, run on the host: any offsets give each result one tile."""

import ctypes

import numpy as np
import pytest

from tvm_cutlass_byoc.codegen.toolchain import nvcc

ROWS, COLUMNS = 16, 8
SOURCE = f"""#include "kernels/gemm/groups.cuh"
using namespace tvm_cutlass;
using Tiles = GroupedTiles<int64_t, {ROWS}, {COLUMNS}>;

// Each of `blocks` walks its own tiles, and one past them. Returns the room that a grid has spare.
extern "C" __attribute__((visibility("default"))) int64_t walk(
    int64_t* ends, int groups, int m, int n, int swizzle, int blocks, int* owners, int* writes) {{
  Operand const a{{nullptr, {{1, groups, m, 8}}}}, b{{nullptr, {{1, groups, n, 8}}}};
  Operand const all[] = {{a, b, {{ends}}}};
  Problem const problem(Call{{all}});
  unsigned const count = Tiles(problem, all[kEnds], swizzle).count();
  for (unsigned block = 0; block < blocks; ++block) {{
    Tiles tiles(problem, all[kEnds], swizzle);
    for (unsigned tile = block; tile < count + blocks; tile += blocks) {{
      Position const at = tiles.corner(tile);
      for (int row = at.row; tile < count && row < min(at.row + {ROWS}, tiles.end()); ++row)
        for (int column = at.column; column < min(at.column + {COLUMNS}, n); ++column)
          owners[row * n + column] = at.inner, ++writes[row * n + column];
    }}
  }}
  return Tiles::most(problem) - count;
}}
"""


@pytest.fixture(scope="module")
def walk():
    return ctypes.CDLL(str(nvcc.cached_library(nvcc.compile_objects([SOURCE], 90), 90))).walk


def test_each_result_is_written_once_by_its_own_group(walk):
    random = np.random.default_rng(0)
    for trial in range(1000):
        groups, m, n, swizzle, blocks = random.integers(1, [12, 300, 40, 9, 20]).tolist()
        ends = random.integers(-20, m + 40, groups) // (step := random.choice([1, ROWS, 90])) * step
        ends = np.sort(ends) if trial % 3 else ends * random.choice([1, 1, 1, 2**40, -1], groups)
        owners, writes = np.zeros((2, m + ROWS, n), "int32")
        pointers = [each.ctypes.data_as(ctypes.c_void_p) for each in (ends, owners, writes)]
        assert walk(pointers[0], groups, m, n, swizzle, blocks, *pointers[1:]) >= 0
        expected = (np.arange(m)[:, None] < [*ends[:-1], m]).argmax(1)
        assert (expected == owners[:m].T).all()
        assert (writes[:m] == 1).all()
        assert not writes[m:].any()
