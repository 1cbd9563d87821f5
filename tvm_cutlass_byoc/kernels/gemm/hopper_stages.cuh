// The work on a pipeline stage of Hopper's GEMM that ordinary instructions do, and not wgmma.
#pragma once

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/moments.cuh"

namespace tvm_cutlass {

// A warp transposes 32x32 words in place. Under the swizzle, no two lanes meet in a bank.
__device__ inline void transpose_panel(uint8_t* panel) {
  int const lane = threadIdx.x % 32;
  auto const at = [panel](int row, int word) {
    return reinterpret_cast<uint32_t*>(panel + (word * 4 ^ row % 8 * 16) + row * kTileRowBytes);
  };
  Pack<uint32_t, 4> column[8];
#pragma unroll
  for (int row = 0; row < 32; ++row) column[row / 4][row % 4] = *at(row, lane);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) store_pack(at(lane, i * 4), column[i]);
}

// Adds a stage of A to the moments of the rows that this lane has sums of. `rows` is the warp's
// first. The swizzle only reorders a row, so it needs no undoing.
template <class Config, int Count>
__device__ void add_rows(Moments<Config> (&moments)[Count], uint8_t const* rows) {
  using T = typename Config::A;
  int const lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < Count * 2; ++i) {
    int const row = i / 4 * kAtomRows + lane_row(i / 2 % 2);
    // Neighbouring rows start in opposite halves, and so in different banks.
    uint8_t const* chunk = rows + row * kTileRowBytes + (lane % 8 ^ i % 2 * 4) * 16;
    moments[i / 2].add_16_bytes(reinterpret_cast<T const*>(chunk));
  }
}

}  // namespace tvm_cutlass
