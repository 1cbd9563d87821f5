// The stages in shared memory through which the mma.sync GEMM passes tiles of A and B.
#pragma once

#include "kernels/gemm/problem.cuh"

namespace tvm_cutlass {

// The sizes that follow from a config.
template <class Config>
struct MmaTiling {
  static constexpr int kRowBytes = Config::kRowBytes, kChunks = kRowBytes / 16;
  static constexpr int kTileK = kRowBytes / sizeof(typename Config::A);
  static constexpr int kWarpsN = Config::kTileN / Config::kWarpN;
  static constexpr int kThreads = Config::kTileM / Config::kWarpM * kWarpsN * 32;
  // A warp's atoms lie one below the other, and each is as wide as its tile.
  static constexpr int kAtoms = Config::kWarpM / kWarpRows;
  using Accumulators = typename Config::Accumulator[kAtoms][Config::kWarpN / 2];

  struct Stage {
    uint8_t a[Config::kTileM * kRowBytes], b[Config::kTileN * kRowBytes];
  };
  using Stages = Stage[Config::kStages];

  // The corner of this thread's warp, within a tile.
  __device__ static int warp_row() { return threadIdx.x / 32 / kWarpsN * Config::kWarpM; }
  __device__ static int warp_column() { return threadIdx.x / 32 % kWarpsN * Config::kWarpN; }

  // Where 16 bytes of a row lie in a stage. Any eight rows then start in different banks.
  __device__ static int offset(int row, int chunk) {
    return swizzle<kRowBytes>(row * kRowBytes + chunk * 16);
  }
};

}  // namespace tvm_cutlass
