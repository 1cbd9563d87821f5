// The main loop of Hopper's GEMM: a warpgroup multiplies the stages of one tile with wgmma.
#pragma once

#include "kernels/gemm/block_scales.cuh"
#include "kernels/gemm/hopper_pipeline.cuh"

namespace tvm_cutlass {

template <class Config>
struct HopperMainLoop {
  using Tiling = HopperTiling<Config>;
  using Accumulators = typename Tiling::Accumulators;
  static constexpr int kAtoms = Tiling::kAtoms;
  using Scales = ScalesFor<Config, kAtoms, kAtomRows>;

  StageBarriers<Config>& barriers;
  uint64_t const a, b;  // The descriptors of the first stage.
  StageRelease<Config> const release;
  PipelineState<Config::kStages> state;

  // `first_row` is the warpgroup's, within a tile.
  template <class Scheduler>
  __device__ HopperMainLoop(typename Tiling::Stages& stages, StageBarriers<Config>& barriers,
                            Scheduler const& at, int first_row)
      : barriers(barriers),
        a(tile_descriptor(stages[0].a + first_row * kTileRowBytes)),
        b(tile_descriptor(stages[0].b)),
        release(barriers, at) {}

  // Two functions overlap the products: `each_step(step, stage)` may read the stage, and
  // `while_last_runs()` comes before the last wait.
  template <class EachStep, class WhileLastRuns>
  __device__ void run(Accumulators& totals, Scales const& scales, int first_step, int depth,
                      EachStep each_step, WhileLastRuns while_last_runs) {
    Accumulators of_one_stage;
    Accumulators& sums = Config::kPromotes ? of_one_stage : totals;
#pragma unroll
    for (int i = 0; Config::kPromotes && i < kAtoms * Config::kTileN / 2; ++i)
      totals[i % kAtoms][i / kAtoms] = 0;
    int previous = 0, step = 0;
    auto next_scales = scales.load(first_step * Tiling::kTileK);
    // Were the loop allowed not to run, ptxas would copy the sums, and serialize every wgmma.
#pragma unroll 1
    do {
      barriers.ready(state.stage).wait(state.phase);
      uint64_t const offset = state.stage * descriptor_step(sizeof(typename Tiling::Stage));
      multiply(sums, a + offset, b + offset, !Config::kPromotes && step > 0);
      each_step(step, state.stage);
      if constexpr (Config::kPromotes) {
        // Tensor cores keep only about 14 bits of an fp8 sum, so each stage's is added in fp32.
        auto const own_scales = next_scales;
        next_scales = scales.load((first_step + step + 1) * Tiling::kTileK);
        cute::warpgroup_wait<0>();
        fence_registers(sums);
        release(state.stage);
#pragma unroll
        for (int i = 0; i < kAtoms * Config::kTileN / 2; ++i)
          totals[i % kAtoms][i / kAtoms] +=
              own_scales.apply(sums[i % kAtoms][i / kAtoms], i % kAtoms, i / kAtoms / 2 % 2);
      } else {
        cute::warpgroup_wait<1>();
        if (step > 0) release(previous);
        previous = state.stage;
      }
      state.advance();
    } while (++step < depth);
    while_last_runs();
    if constexpr (!Config::kPromotes) {
      cute::warpgroup_wait<0>();
      fence_registers(sums);
      release(previous);
    }
  }

  // Lets a tile's stages go by, for a warpgroup that has no rows in it.
  __device__ void pass(int depth) {
#pragma unroll 1
    for (int step = 0; step < depth; ++step, state.advance()) {
      barriers.ready(state.stage).wait(state.phase);
      release(state.stage);
    }
  }

 private:
  // Starts the products of one stage.
  __device__ static void multiply(Accumulators& sums, uint64_t a, uint64_t b, bool adds) {
    constexpr int kAlongK = 32, kAcrossK = 16 * kTileRowBytes;  // A wgmma is 32 bytes deep.
    constexpr int kStepA = Config::kTransposedA && !Tiling::kNeedsTransposeA ? kAcrossK : kAlongK;
    constexpr int kStepB = Config::kTransposedB && !Tiling::kNeedsTransposeB ? kAcrossK : kAlongK;
    fence_registers(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kTileRowBytes / kAlongK; ++step) {
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        wgmma<typename Config::Atom>(
            sums[atom], adds || step > 0,
            a + descriptor_step(atom * kAtomRows * kTileRowBytes + step * kStepA),
            b + descriptor_step(step * kStepB));
      }
    }
    cute::warpgroup_commit_batch();
  }
};

}  // namespace tvm_cutlass
