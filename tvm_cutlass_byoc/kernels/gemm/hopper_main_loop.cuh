// The main loop of Hopper's GEMM: a warpgroup multiplies the stages of one tile with wgmma.
#pragma once

#include "kernels/gemm/block_scales.cuh"
#include "kernels/gemm/hopper_pipeline.cuh"

namespace tvm_cutlass {

template <class Config>
struct HopperMainLoop {
  using Tiling = HopperTiling<Config>;
  using Accumulators = typename Tiling::Accumulators;
  static constexpr int kAtoms = Tiling::kAtoms, kPeers = Tiling::kPeers;
  using Scales = ScalesFor<Config, kAtoms, kAtomRows>;

  StageBarriers<Config>& barriers;
  uint64_t const a, b;   // The descriptors of the first stage.
  int const lane, peer;  // Each of the first lanes signals one block that loads into the stages.
  PipelineState<Config::kStages> state;

  // `first_row` is the warpgroup's, within a tile.
  template <class Scheduler>
  __device__ HopperMainLoop(typename Tiling::Stages& stages, StageBarriers<Config>& barriers,
                            Scheduler const& at, int first_row)
      : barriers(barriers),
        a(tile_descriptor(stages[0].a + first_row * kTileRowBytes)),
        b(tile_descriptor(stages[0].b)),
        lane(threadIdx.x % 32),
        peer(lane < Config::kClusterM
                 ? at.rank(lane, at.n_rank, at.k_rank)
                 : at.rank(at.m_rank,
                           (at.n_rank + lane - Config::kClusterM + 1) % Config::kClusterN,
                           at.k_rank)) {}

  // Two functions overlap the products: `each_step(step, stage)` may read the stage, and
  // `while_last_runs()` comes before the last wait. The atoms from `Atoms` on may be left out.
  template <int Atoms = kAtoms, class EachStep, class WhileLastRuns>
  __device__ void run(Accumulators& sums, Scales const& scales, int first_step, int depth,
                      EachStep each_step, WhileLastRuns while_last_runs) {
    if constexpr (Config::kPromotedAtoms > 0) {
      run_promoting(sums, scales, first_step, depth, each_step);
      while_last_runs();
    } else {
      int previous = 0, step = 0;
      // Were the loop allowed not to run, ptxas would copy the sums, and serialize every wgmma.
#pragma unroll 1
      do {
        barriers.ready(state.stage).wait(state.phase);
        multiply<Atoms>(sums, 0, step > 0);
        each_step(step, state.stage);
        cute::warpgroup_wait<1>();
        if (step > 0) release(previous);
        previous = state.stage;
        state.advance();
      } while (++step < depth);
      while_last_runs();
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
  // Tensor cores keep only about 14 bits of an fp8 sum, so each stage's is added in fp32.
  template <class EachStep>
  __device__ void run_promoting(Accumulators& totals, Scales const& scales, int first_step,
                                int depth, EachStep each_step) {
    constexpr int kValues = Config::kTileN / 2, kAtOnce = Config::kPromotedAtoms;
    typename Tiling::Register sums[kAtOnce][kValues];
#pragma unroll
    for (int i = 0; i < kAtoms * kValues; ++i) totals[i % kAtoms][i / kAtoms] = 0;
    // A step is shorter than a trip to L2, so a quad loads the scales of four, that far ahead.
    auto const load_from = [&](int step) {
      return scales.load((first_step + step + int(threadIdx.x % 4)) * Tiling::kTileK);
    };
    auto coming = load_from(0), held = coming;
    int step = 0;
#pragma unroll 1
    do {
      barriers.ready(state.stage).wait(state.phase);
      auto own = held;
#pragma unroll
      for (int first = 0; first < kAtoms; first += kAtOnce) {
        multiply<kAtOnce>(sums, first, false);
        if (first == 0) {
          each_step(step, state.stage);
          if (step % 4 == 0) held = coming, coming = load_from(step + 4);
          own = held.of_lane(step % 4);
        }
        cute::warpgroup_wait<0>();
        fence_registers(sums);
        if (first + kAtOnce == kAtoms) release(state.stage);
#pragma unroll
        for (int i = 0; i < kAtOnce * kValues; ++i) {
          int const atom = i % kAtOnce, value = i / kAtOnce;
          totals[first + atom][value] += own.apply(sums[atom][value], first + atom, value / 2 % 2);
        }
      }
      state.advance();
    } while (++step < depth);
  }

  // Starts the products of the current stage, for the atoms from `first` on.
  template <int Atoms, class Sums>
  __device__ void multiply(Sums& sums, int first, bool adds) const {
    uint64_t const offset = state.stage * descriptor_step(sizeof(typename Tiling::Stage));
    constexpr int kAlongK = 32, kAcrossK = 16 * kTileRowBytes;  // A wgmma is 32 bytes deep.
    constexpr int kStepA = Config::kTransposedA && !Tiling::kNeedsTransposeA ? kAcrossK : kAlongK;
    constexpr int kStepB = Config::kTransposedB && !Tiling::kNeedsTransposeB ? kAcrossK : kAlongK;
    fence_registers(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kTileRowBytes / kAlongK; ++step) {
#pragma unroll
      for (int atom = 0; atom < Atoms; ++atom) {
        wgmma<typename Config::Atom>(
            sums[atom], adds || step > 0,
            a + offset +
                descriptor_step((first + atom) * kAtomRows * kTileRowBytes + step * kStepA),
            b + offset + descriptor_step(step * kStepB));
      }
    }
    cute::warpgroup_commit_batch();
  }

  __device__ void release(int stage) const {
    if constexpr (kPeers > 1) {
      barriers.empty[stage].arrive(peer, lane < kPeers);
    } else if (lane == 0) {
      barriers.empty[stage].arrive();
    }
  }
};

}  // namespace tvm_cutlass
