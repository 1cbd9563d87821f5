// Finds the moments of A's rows in the stages of Hopper's GEMM, while wgmma reads them too.
//
// The warps that multiply also sum the rows, because wide tiles leave too few registers for more
// warps. A small tile's steps are too short to hide that, so it may have summers: a second warp for
// each one that multiplies.
#pragma once

#include "kernels/gemm/hopper_pipeline.cuh"
#include "kernels/gemm/moments.cuh"
#include "kernels/gemm/scheduler.cuh"

namespace tvm_cutlass {

// What the summers found. Tiles take the two halves in turn.
template <class Config>
using SummedRows = float2[Config::kHasSummers ? 2 : 1][Config::kHasSummers ? Config::kTileM : 1];

// A lane has two rows of each atom. Without `kFusesMoments`, this does nothing.
template <class Config, int Atoms>
struct StageMoments {
  Moments<Config> rows[Atoms * 2];
  bool are_new = true;  // Otherwise the tile before had the same rows, and found them.
  int turn = 0;

  __device__ void start_tile() {
    if (!are_new) return;
#pragma unroll
    for (auto& row : rows) row = {};
  }

  // `first` is the warp's first row in the stage. The swizzle only reorders a row, so it needs no
  // undoing. TMA could overtake these reads, but they land before the next step releases the stage.
  __device__ void add(uint8_t const* first) {
    if constexpr (Config::kFusesMoments) {
      if (!are_new) return;
#pragma unroll
      for (int i = 0; i < Atoms * 4; ++i) add_chunk(i, chunk(first, i));
    }
  }

  // A lane reads two chunks of 16 bytes from each of its rows.
  __device__ static uint4 const* chunk(uint8_t const* first, int i) {
    int const row = i / 4 * kAtomRows + lane_row(i / 2 % 2);
    // Neighbouring rows start in opposite halves, and so in different banks.
    return reinterpret_cast<uint4 const*>(first + row * kTileRowBytes) +
           (threadIdx.x % 8 ^ i % 2 * 4);
  }

  __device__ void add_chunk(int i, uint4 const* values) {
    rows[i / 2].add_16_bytes(reinterpret_cast<typename Config::A const*>(values));
  }

  // Passes a tile's moments from a summer to the warp that multiplies its rows. Both call this.
  __device__ void hand_over(SummedRows<Config>& shared, int warp, bool is_summer) {
    float2* const own = shared[turn ^= 1] + warp * kWarpRows;
#pragma unroll
    for (int i = 0; is_summer && i < 2; ++i) own[lane_row(i)] = {rows[i].scale, rows[i].mean};
    cutlass::arch::NamedBarrier::sync(64, 1 + warp);
#pragma unroll
    for (int i = 0; !is_summer && i < 2; ++i)
      rows[i].scale = own[lane_row(i)].x, rows[i].mean = own[lane_row(i)].y;
  }

  // Puts the moments in the place of those that the epilogue would have read.
  template <class Epilogue, class Vectors>
  __device__ void replace_in(Vectors& vectors) const {
    if constexpr (Config::kFusesMoments) {
      auto const replace = [&](auto source, auto vector) {
        constexpr int kNumber = decltype(source)::kNumber;
        if constexpr (kNumber == Config::kScale || kNumber == Config::kMean) {
#pragma unroll
          for (int i = 0; i < Atoms * 4; ++i)
            vector.values[i / 2][i % 2] =
                kNumber == Config::kScale ? rows[i / 2].scale : rows[i / 2].mean;
        }
        return vector;
      };
      vectors = Epilogue::Evaluate::map_sources(replace, vectors);
    }
  }

  // Turns new sums into moments, which the first tile of the rows stores.
  __device__ void finish(Operand const* operands, int m, Problem const& problem, Position at) {
    if constexpr (Config::kFusesMoments) {
      if (!are_new) return;
#pragma unroll
      for (int i = 0; i < Atoms * 2; ++i) {
        Position const row = moved(at, i / 2 * 64 + lane_row(i % 2), 0);
        rows[i].template finish<4>(problem, operands[kA], row, row.row < m);
        if (at.column == 0 && threadIdx.x % 4 == 0 && row.row < m) rows[i].store(operands, row);
      }
    }
  }
};

// The work of the summer of that number.
template <class Config, class Scheduler>
__device__ void sum_stages(typename HopperTiling<Config>::Stages& stages,
                           StageBarriers<Config>& barriers, SummedRows<Config>& summed,
                           Scheduler const& scheduler, Problem const& problem,
                           Operand const* operands, int summer) {
  StageRelease<Config> const release(barriers, scheduler);
  StageMoments<Config, 1> moments;
  PipelineState<Config::kStages> state;
  grid_dependency_wait();
  for (unsigned work = scheduler.first; work < scheduler.count; work += scheduler.stride) {
    Position at = moved(scheduler.corner(work), summer * kWarpRows, 0);
    locate_now(at);
    moments.start_tile();
    // Each step sums the chunks that the step before it loaded.
    uint4 chunks[4] = {};
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < scheduler.depth; ++step, state.advance()) {
      barriers.full[state.stage].wait(state.phase);
      uint4 coming[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        coming[i] = *moments.chunk(stages[state.stage].a + summer * kWarpRows * kTileRowBytes, i);
      if (step > 0) release(previous);
#pragma unroll
      for (int i = 0; i < 4; ++i) moments.add_chunk(i, &chunks[i]), chunks[i] = coming[i];
      previous = state.stage;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) moments.add_chunk(i, &chunks[i]);
    moments.finish(operands, scheduler.rows, problem, at);
    moments.hand_over(summed, summer, true);
    release(previous);
  }
}

}  // namespace tvm_cutlass
