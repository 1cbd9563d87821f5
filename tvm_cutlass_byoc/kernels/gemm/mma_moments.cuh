// Finds the moments of A's rows in the stages of the mma.sync GEMM.
#pragma once

#include "kernels/gemm/mma_pipeline.cuh"
#include "kernels/gemm/moments.cuh"

namespace tvm_cutlass {

// Where every warp of a block finds its rows' moments, for as long as its tiles share those rows.
template <class Config>
struct SharedMoments {
  float scale[Config::kFusesMoments ? Config::kTileM : 1];
  float mean[Config::kFusesMoments ? Config::kTileM : 1];
};

// Neighbouring threads share a row of the tile.
template <class Config>
struct TileMoments : Moments<Config> {
  using Tiling = MmaTiling<Config>;
  static constexpr int kLanes = Tiling::kThreads / Config::kTileM;
  static constexpr int kChunks = Tiling::kChunks / kLanes;
  static_assert(kLanes * kChunks == Tiling::kChunks);

  __device__ void add_stage(uint8_t const* tile) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      int const at = Tiling::offset(threadIdx.x / kLanes, threadIdx.x % kLanes * kChunks + i);
      this->add_16_bytes(reinterpret_cast<typename Config::A const*>(tile + at));
    }
  }

  __device__ void publish(SharedMoments<Config>& shared, Operand const* operands,
                          Problem const& problem, Position tile, int m) {
    int const row = threadIdx.x / kLanes;
    Position const at = moved(tile, row, 0);
    this->template finish<kLanes>(problem, operands[kA], at, at.row < m);
    if (threadIdx.x % kLanes > 0) return;
    shared.scale[row] = this->scale, shared.mean[row] = this->mean;
    if (at.column == 0 && at.row < m) this->store(operands, at);
  }
};

}  // namespace tvm_cutlass
