// Where a lane's values lie in the accumulator of mma.sync and of wgmma.
//
// A warp holds 16 rows. Of every 8 columns, a lane holds a pair of neighbours in each of two rows,
// which are 8 apart. Its registers run through the pair, then the two rows, then the columns.
#pragma once

namespace tvm_cutlass {

constexpr int kWarpRows = 16;

// This lane's row among its warp's. `half` is 0 for the upper one, 1 for the lower, and goes on
// into any atoms that lie straight below.
__device__ inline int lane_row(int half = 0) { return threadIdx.x % 32 / 4 + half * 8; }

// This thread's row in a block whose warps lie one below the other.
__device__ inline int thread_row(int half = 0) {
  return threadIdx.x / 32 * kWarpRows + lane_row(half);
}

// The first of this lane's two columns, among 8.
__device__ inline int lane_column() { return threadIdx.x % 4 * 2; }

}  // namespace tvm_cutlass
