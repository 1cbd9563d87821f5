// Gathers the rows of A for Hopper's grouped GEMM. TMA moves only boxes, so warps use cp.async.
#pragma once

#include "kernels/common/cp_async.cuh"
#include "kernels/convolution/windows.cuh"
#include "kernels/gemm/hopper_loader.cuh"

namespace tvm_cutlass {

template <class Config>
struct GatheringLoader : MatrixLoader<Config, kA> {
  using Tiling = HopperTiling<Config>;

  __device__ static void prefetch_descriptions(OperandMaps const&, Problem const&) {}

  static cudaError_t describe(OperandMaps&, Call const& call, Problem const&) {
    return is_aligned(call.operands[kA], kColumn, Tiling::kElementBytes, 16) ? cudaSuccess
                                                                             : kDeclined;
  }

  // `thread` counts the threads that gather. Each copies 16 bytes of a row in each pass down a
  // tile.
  template <class Scheduler>
  __device__ static void gather(typename Tiling::Stages& stages, StageBarriers<Config>& barriers,
                                Scheduler& scheduler, Operand const* operands, int thread) {
    using Patches = typename Config::Patches;
    using T = typename Config::A;
    constexpr int kChunks = kTileRowBytes / 16, kPassRows = Tiling::kGatherers * 32 / kChunks;
    constexpr int kPasses = Config::kTileM / kPassRows;
    static_assert(Config::kClusterN == 1 && kPassRows % 8 == 0);

    Operand const& table = operands[Patches::kImage];
    int const own_k = thread % kChunks * (16 / sizeof(T)), last_k = table.size[kColumn];
    int const own_offset = swizzle<kTileRowBytes>(thread * 16);
    PipelineState<Config::kStages> state;
    for (unsigned work = scheduler.first; work < scheduler.count; work += scheduler.stride) {
      int const first_row = scheduler.corner(work).row + thread / kChunks;
      T const* rows[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        int const row = first_row + pass * kPassRows;
        // A row past the group's end is another group's, and is not worth loading.
        Pixel const source = Patches::corner(table, row < scheduler.rows ? row : -1);
        rows[pass] = Patches::template element<T>(table, source, 0, own_k);
      }
#pragma unroll 1
      for (int step = 0; step < scheduler.depth; ++step, state.advance()) {
        int const k = step * Tiling::kTileK;
        barriers.empty[state.stage].wait(state.phase ^ 1);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          copy_16_bytes(stages[state.stage].a + own_offset + pass * kPassRows * kTileRowBytes,
                        rows[pass] + k, rows[pass] && k + own_k < last_k);
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(
            reinterpret_cast<uint64_t const*>(&barriers.full[state.stage]));
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");  // A thread must outlive its copies.
  }
};

}  // namespace tvm_cutlass
