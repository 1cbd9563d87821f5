// The GEMM of every GPU but Hopper, on cp.async and mma.sync. Like Hopper's, it is put together
// from a scheduler, a loader for each operand, a main loop and an epilogue.
//
// A block stays resident and walks over tiles unless K is split. The epilogue needs no stage, so
// the next tile loads while it runs.
#pragma once

#include "kernels/gemm/mma_epilogue.cuh"
#include "kernels/gemm/mma_main_loop.cuh"
#include "kernels/gemm/mma_split_k.cuh"
#include "kernels/gemm/scheduler.cuh"

namespace tvm_cutlass {

template <class Config, class Tree, class Epilogue = MmaEpilogue<Config, Tree>>
struct MmaGemm {
  using Tiling = MmaTiling<Config>;
  using MainLoop = MmaMainLoop<Config>;
  using SplitK = WorkspaceSplitK<Config>;
  static constexpr int kThreads = Tiling::kThreads, kBlocksPerSm = Config::kBlocksPerSm;
  static constexpr int kSplitK = Config::kSplitK;
  // A small tile leaves the registers to hold its epilogue's sources through the main loop.
  static constexpr bool kLoadsSourcesFirst = Config::kWarpM * Config::kWarpN <= 32 * 32;

  struct Schedule : Config {
    static constexpr int kClusterM = 1, kClusterN = 1;
    static constexpr bool kPingPong = false;
  };
  using Scheduler = SchedulerFor<Schedule>;

  struct Shared {
    typename Tiling::Stages stages;
    SharedMoments<Config> moments;
  };

  struct Params {
    Operands<Config::kOperands> operands;
    Problem problem;
    typename SplitK::Slot* slots;
    int swizzle_size;
  };

  __device__ static void run(Params const& params, Shared& shared) {
    Problem const& problem = params.problem;
    Operand const* operands = params.operands.all;
    int const depth = ceil_div(unsigned(problem.k), Tiling::kTileK * kSplitK);
    Scheduler scheduler(problem, operands, params.swizzle_size, depth);
    if (scheduler.first >= scheduler.count) return grid_dependency_wait();
    int const& m = scheduler.rows;  // It changes from group to group.
    int const first_k = scheduler.k_rank * depth * Tiling::kTileK;
    int const last_k = kSplitK == 1 ? problem.k : min(first_k + depth * Tiling::kTileK, problem.k);
    auto const loop_at = [&](Position tile) {
      return MainLoop{
          shared.stages, {operands, tile, m}, {operands, tile, problem.n}, first_k, last_k};
    };

    Position tile = scheduler.corner(scheduler.first);
    MainLoop main_loop = loop_at(tile);
    main_loop.start(kHasDependentLaunch && operands[kB].is_early);
    SplitK const split_k{params.slots[scheduler.first], scheduler.k_rank};
    if constexpr (kSplitK > 1) split_k.open();

    bool finds_moments = Config::kFusesMoments;
    for (unsigned work = scheduler.first;;) {
      Epilogue const epilogue(operands, shared.moments, tile, m, problem.n);
      decltype(epilogue.load(0)) sources;
      if constexpr (kLoadsSourcesFirst) sources = epilogue.load(0);

      typename Tiling::Accumulators sums = {};
      typename MainLoop::Scales const scales{operands, moved(tile, Tiling::warp_row(), 0)};
      std::conditional_t<Config::kFusesMoments, TileMoments<Config>, RowSums> moments;
      // A branch inside the loop would keep the sums of the rows from hiding among the products.
      if (!finds_moments) {
        main_loop.run(sums, scales, [](uint8_t const*) {});
      } else if constexpr (Config::kFusesMoments) {
        main_loop.run(sums, scales, [&](uint8_t const* stage) { moments.add_stage(stage); });
      }
      if constexpr (kSplitK > 1) {
        if (!split_k.reduce(sums, moments)) return;
      }
      if constexpr (Config::kFusesMoments) {
        if (finds_moments) moments.publish(shared.moments, operands, problem, tile, m);
      }
      __syncthreads();

      bool const is_last = kSplitK > 1 || (work += scheduler.stride) >= scheduler.count;
      if (!is_last) {
        int const top = tile.row;
        tile = scheduler.corner(work);
        loop_at(tile).start();
        finds_moments = Config::kFusesMoments && !Scheduler::shares_rows(problem, top, tile);
      }
      if constexpr (!kLoadsSourcesFirst) sources = epilogue.load(0);
      epilogue.finish(sums, sources);
      if (is_last) return;
      // The loaders are made again, which leaves their registers to the epilogue.
      locate_now(tile);
      main_loop = loop_at(tile);
    }
  }

  static cudaError_t launch(Call const& call) {
    Params const params{Operands<Config::kOperands>(call), Problem(call),
                        static_cast<typename SplitK::Slot*>(call.workspace),
                        int(call.runtime_setting)};
    constexpr int kBytes = sizeof(typename Config::A);
    bool const is_aligned_along_k = params.problem.k > 0 && params.problem.k % (16 / kBytes) == 0 &&
                                    is_aligned(call.operands[kA], kColumn, kBytes, 16) &&
                                    is_aligned(call.operands[kB], kColumn, kBytes, 16);
    if (!is_aligned_along_k || !Epilogue::takes(call.operands)) return kDeclined;
    int capacity;
    dim3 grid;
    TVM_CUTLASS_TRY(Launcher<MmaGemm>::capacity(capacity));
    TVM_CUTLASS_TRY(Scheduler::grid_for(params.problem, params.swizzle_size, capacity, grid));
    int64_t const slots = kSplitK > 1 ? int64_t(grid.x) * grid.z / kSplitK : 0;
    if (slots * int64_t(sizeof(*params.slots)) > call.workspace_bytes) return kDeclined;
    return Launcher<MmaGemm>::launch(grid, call.stream, params);
  }
};

}  // namespace tvm_cutlass
