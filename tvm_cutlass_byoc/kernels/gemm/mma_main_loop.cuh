// The main loop of the mma.sync GEMM. Every warp both loads and multiplies.
//
// Tiles go from memory through the stages to two sets of fragments. The one barrier of a step comes
// before its last products, whose fragments are already in registers, so those hide the barrier.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "kernels/common/mma_sync.cuh"
#include "kernels/gemm/block_scales.cuh"
#include "kernels/gemm/mma_loader.cuh"

namespace tvm_cutlass {

template <class Config>
struct MmaMainLoop {
  using Tiling = MmaTiling<Config>;
  using Accumulators = typename Tiling::Accumulators;
  using Stage = typename Tiling::Stage;
  using LoaderA = std::conditional_t<std::is_void_v<typename Config::Patches>,
                                     RowLoader<Config, kA>, WindowLoader<Config>>;
  static constexpr int kStages = Config::kStages, kTileK = Tiling::kTileK;
  static constexpr int kAtoms = Tiling::kAtoms, kStrips = Config::kWarpN / 16;
  static constexpr int kSlices = Tiling::kRowBytes / 32;  // An mma.sync is 32 bytes deep.
  using Scales = ScalesFor<Config, kAtoms>;
  // A burst of loads delays the products, but a short pipeline cannot wait for a second part.
  static constexpr int kLoadParts = (kStages - 1) * kSlices > 4 ? 2 : 1;

  Stage* stages;
  LoaderA a;
  RowLoader<Config, kB> b;
  int first_k, last_k;

  // Fills all stages but one. Early weights start while the previous kernel is still running.
  __device__ void start(bool loads_b_early = false) const {
#pragma unroll 1
    for (int stage = 0; loads_b_early && stage < kStages - 1; ++stage)
      b.load(stages[stage].b, first_k + stage * kTileK, last_k);
    grid_dependency_wait();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      if (!loads_b_early) b.load(stages[stage].b, first_k + stage * kTileK, last_k);
      a.load(stages[stage].a, first_k + stage * kTileK, last_k);
      cutlass::arch::cp_async_fence();
    }
  }

  // `each_step(tile of A)` may read a stage. A barrier must come before the next `start`.
  template <class EachStep>
  __device__ void run(Accumulators& sums, Scales const& scales, EachStep each_step) const {
    Fragments fragments[2];
    Stage *current = stages, *spare = stages + kStages - 1;
    wait_for_stage();
    fragments[0].load(*current, 0);
#pragma unroll 1
    for (int k = first_k; k < last_k; k += kTileK) {
      auto const own_scales = scales.load(k);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        bool const is_last = slice == kSlices - 1;
        if (!is_last) fragments[(slice + 1) % 2].load(*current, slice + 1);
        if (slice < kLoadParts) {
          a.load(spare->a, k + (kStages - 1) * kTileK, last_k, slice, kLoadParts);
          b.load(spare->b, k + (kStages - 1) * kTileK, last_k, slice, kLoadParts);
        }
        if (slice == kLoadParts - 1) cutlass::arch::cp_async_fence();
        if (is_last) {
          each_step(current->a);
          wait_for_stage();
          spare = current, current = current == stages + kStages - 1 ? stages : current + 1;
          fragments[0].load(*current, 0);
        }
        fragments[slice % 2].multiply(sums, own_scales);
      }
    }
    cutlass::arch::cp_async_wait<0>();  // Zeros from past the end must not land on the next tile.
  }

 private:
  __device__ static void wait_for_stage() {
    cutlass::arch::cp_async_wait<kStages - 2>();
    __syncthreads();
  }

  // What a warp multiplies at one depth.
  struct Fragments {
    cutlass::Array<uint32_t, 4> a[kAtoms], b[kStrips];

    __device__ void load(Stage const& stage, int slice) {
      constexpr int kApart = 16 * Tiling::kRowBytes;
      int const lane = threadIdx.x % 32;
      int const in_a = Tiling::offset(Tiling::warp_row() + lane % 16, slice * 2 + lane / 16);
      int const in_b = Tiling::offset(Tiling::warp_column() + lane / 16 * 8 + lane % 8,
                                      slice * 2 + lane / 8 % 2);
#pragma unroll
      for (int i = 0; i < kAtoms; ++i) a[i] = load_matrices(stage.a + in_a + i * kApart);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) b[i] = load_matrices(stage.b + in_b + i * kApart);
    }

    template <class Loaded>
    __device__ void multiply(Accumulators& totals, Loaded const& scales) const {
#pragma unroll
      for (int i = 0; i < kAtoms * kStrips * 2; ++i) {
        // The walk turns round at each edge, so that neighbours share an operand's registers.
        int const column = i / kAtoms, atom = column % 2 ? kAtoms - 1 - i % kAtoms : i % kAtoms;
        typename Config::Accumulator *const total = totals[atom] + column * 4, part[4] = {};
        mma_sync<typename Config::A, typename Config::B>(Config::kPromotes ? part : total,
                                                         a[atom].data(),
                                                         b[column / 2].data() + column % 2 * 2);
        // Tensor cores keep only about 14 bits of an fp8 sum, so each one is added in fp32.
#pragma unroll
        for (int j = 0; Config::kPromotes && j < 4; ++j)
          total[j] += scales.apply(part[j], atom, j / 2);
      }
    }
  };
};

}  // namespace tvm_cutlass
