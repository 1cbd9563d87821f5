// Hopper's GEMM, put together from a scheduler, a loader for each operand, a main loop and an
// epilogue. A thread for each operand feeds a pipeline by TMA, and warpgroups drain it with wgmma.
//
// The warpgroups either share each tile, or take tiles in turn ("ping-pong"), so that one's
// epilogue hides behind the other's main loop. The blocks of a cluster either share loads by
// multicast, or each sum a part of K, or both. A block stays resident and walks over tiles unless K
// is split.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/gemm/hopper_epilogue.cuh"
#include "kernels/gemm/hopper_gather.cuh"
#include "kernels/gemm/hopper_halves.cuh"
#include "kernels/gemm/hopper_loader.cuh"
#include "kernels/gemm/hopper_main_loop.cuh"
#include "kernels/gemm/hopper_moments.cuh"
#include "kernels/gemm/hopper_split_k.cuh"
#include "kernels/gemm/scheduler.cuh"

namespace tvm_cutlass {

// The parts of a plain GEMM. Another kernel derives from this, and replaces some.
template <class Config>
struct HopperGemmParts {
  using Scheduler =
      std::conditional_t<Config::kHalvesLastWave, HalvingScheduler<Config>, SchedulerFor<Config>>;
  using LoaderA = std::conditional_t<(HopperTiling<Config>::kGatherers > 0),
                                     GatheringLoader<Config>, MatrixLoader<Config, kA>>;
  using LoaderB = MatrixLoader<Config, kB>;
  template <class Tree, int Atoms, int Width>
  using Epilogue = HopperEpilogue<Config, Tree, Atoms, Width>;
};

template <class Config, class Tree, class Parts = HopperGemmParts<Config>>
struct HopperGemm {
  using Tiling = HopperTiling<Config>;
  using SplitK = ClusterSplitK<Config>;
  static constexpr int kAtoms = Tiling::kAtoms, kConsumerThreads = Tiling::kConsumerThreads;
  static constexpr int kHelpers = Tiling::kHelpers, kSplitK = Config::kSplitK;
  static constexpr int kPerResult = kColumnsPerResult<Config>, kBlocksPerSm = Config::kBlocksPerSm;
  static constexpr bool kPingPong = Config::kPingPong, kGathers = Tiling::kGatherers > 0;
  static constexpr bool kHalves = Config::kHalvesLastWave;
  // A group or a half gives its tile a last row of its own.
  static constexpr bool kCutsTiles = kIsGrouped<Config> || kHalves;
  static_assert(kSplitK == 1 || !(kPingPong || Config::kFusesMoments));

  using Scheduler = typename Parts::Scheduler;
  using LoaderA = typename Parts::LoaderA;
  using LoaderB = typename Parts::LoaderB;
  using Epilogue = typename Parts::template Epilogue<Tree, kAtoms, SplitK::kWidth / kPerResult>;

  // Past 168 registers a thread, consumers need those of a whole producer warpgroup.
  static constexpr int kAccumulated = (kAtoms + Config::kPromotedAtoms) * Config::kTileN;
  static constexpr bool kMovesRegisters =
      Config::kConsumers == 2 && (kAccumulated >= 256 || Epilogue::kNeedsRegisters);
  // One producer and two consumer warpgroups divide 504 registers a thread among them.
  static constexpr int kProducerRegisters = kHelpers ? 72 : 40;
  static constexpr int kConsumerRegisters = (504 - kProducerRegisters) / 2;
  static constexpr int kThreads =
      kConsumerThreads + (kMovesRegisters ? kWarpgroupThreads : (2 + kHelpers) * 32);

  // The previous kernel's first loads get these cycles, or they would queue behind these weights.
  static constexpr int kHeadStart = 1600;

  struct Shared {
    typename Tiling::Stages stages;
    typename Epilogue::Staging staging;
    typename SplitK::Partials partials;
    StageBarriers<Config> barriers;
    Barrier source_landed[kConsumerThreads / 32], partials_landed;
  };

  struct Params {
    OperandMaps maps;
    typename Epilogue::Params epilogue;
    Problem problem;
    int swizzle_size;
    bool is_early[2];  // As `Operand::is_early`, for A and B.
    // A grid that leaves room for another starts when the previous one does.
    bool starts_early;
  };

  // Loads this block's part of each tile of one operand, for itself and the peers that share it.
  template <GemmOperand Which, class Loader>
  __device__ static void produce(Params const& params, Shared& shared, Scheduler& scheduler,
                                 Position tile) {
    constexpr bool kIsA = Which == kA;
    int const part = kIsA ? scheduler.n_rank : scheduler.m_rank;
    uint16_t peers = 0;
    for (int other = 0; Loader::kParts > 1 && other < Loader::kParts; ++other)
      peers |= 1 << scheduler.rank(kIsA ? scheduler.m_rank : other, kIsA ? other : scheduler.n_rank,
                                   scheduler.k_rank);

    // Weights start on their way while the previous kernel is still running.
    if (!params.is_early[Which]) {
      wait_after_locating(tile);
    } else if (params.starts_early) {
      for (int64_t const start = clock64(); clock64() - start < kHeadStart;) continue;
    }
    PipelineState<Config::kStages> state;
    for (unsigned work = scheduler.first;; tile = scheduler.corner(work)) {
      Loader loader(params.maps, params.problem, params.epilogue.operands.all, tile, part);
      if constexpr (kIsA && kHalves) loader.keep_rows(scheduler.height);
#pragma unroll 1
      for (int step = 0; step < scheduler.depth; ++step, state.advance()) {
        Barrier& landed = shared.barriers.full[state.stage];
        uint8_t* const to = kIsA ? shared.stages[state.stage].a : shared.stages[state.stage].b;
        int const whole_step = scheduler.k_rank * scheduler.depth + step;
        int const k = LoaderA::k_of(whole_step);
        shared.barriers.empty[state.stage].wait(state.phase ^ 1);
        landed.arrive_and_expect_tx(loader.rows * kTileRowBytes);
        loader.load(to, landed, whole_step, k, peers);
      }
      if ((work += scheduler.stride) >= scheduler.count) break;
    }
    // Peers still signal these barriers, so the block must outlive their last reads.
    constexpr bool kOutlivesPeers = Which == (kGathers ? kB : kA);
    for (int i = 0; kOutlivesPeers && Tiling::kPeers > 1 && i < Config::kStages;
         ++i, state.advance())
      shared.barriers.empty[state.stage].wait(state.phase ^ 1);
  }

  __device__ static void consume(Params const& params, Shared& shared, Scheduler& scheduler,
                                 Position at, int warp) {
    int const group = warp / 4, first_row = kPingPong ? 0 : group * kAtoms * kAtomRows;
    HopperMainLoop<Config> main_loop(shared.stages, shared.barriers, scheduler, first_row);
    Epilogue epilogue(params.epilogue, shared.staging, warp, shared.source_landed[warp],
                      scheduler.rows, params.problem.n / kPerResult);
    unsigned work = scheduler.first;
    if (kPingPong && group == 1) work += scheduler.stride, main_loop.state.skip(scheduler.depth);
    StageMoments<Config, kAtoms> moments;
    wait_after_locating(at);

    while (work < scheduler.count) {
      int const top = at.row;
      if constexpr (kCutsTiles) epilogue.m = scheduler.rows;
      at.row += first_row + warp % 4 * kWarpRows;
      typename HopperMainLoop<Config>::Scales const scales{params.epilogue.operands.all, at};
      at.column = unsigned(at.column + scheduler.k_rank * SplitK::kWidth) / kPerResult;
      auto vectors = epilogue.load_vectors(at);
      moments.start_tile();
      if (kPingPong && work != scheduler.first)
        cutlass::arch::NamedBarrier::sync(kConsumerThreads, group);

      Position next{};
      auto const each_step = [&](int step, int stage) {
        if (step == 0) epilogue.request_source(at);
        moments.add(shared.stages[stage].a + (first_row + warp % 4 * kWarpRows) * kTileRowBytes);
      };
      auto const while_last_runs = [&] {
        if constexpr (kPingPong) {
          if (work + scheduler.stride < scheduler.count)
            cutlass::arch::NamedBarrier::arrive(kConsumerThreads, 1 - group);
          main_loop.state.skip(scheduler.depth);
        }
        work += scheduler.stride * (kPingPong ? 2 : 1);
        if (kSplitK == 1 && work < scheduler.count) next = scheduler.corner(work);
        locate_now(next);
        moments.finish(epilogue, params.problem, at, vectors);
      };
      // A group or a half often ends above a tile's second warpgroup, or above its second atom.
      if (kCutsTiles && top + first_row >= epilogue.m) {
        main_loop.pass(scheduler.depth);
        while_last_runs();
        at = next;
        continue;
      }
      typename Tiling::Accumulators sums;
      int const first_step = scheduler.k_rank * scheduler.depth;
      if (kHalves && kAtoms > 1 && top + first_row + kAtomRows >= epilogue.m) {
        main_loop.template run<1>(sums, scales, first_step, scheduler.depth, each_step,
                                  while_last_runs);
      } else {
        main_loop.run(sums, scales, first_step, scheduler.depth, each_step, while_last_runs);
      }
      if constexpr (kSplitK > 1)
        SplitK::reduce(sums, shared.partials, shared.partials_landed, scheduler);
      epilogue.finish(sums, vectors, at);
      if (kSplitK > 1) break;
      at = next;
      moments.are_new = !scheduler.shares_rows(params.problem, top, at);
    }
    epilogue.drain();
  }

  // Each of the first warps does a part, so that their trips to the constant cache overlap.
  __device__ static void set_up(Params const& params, Shared& shared, int warp) {
    if (warp == 0 && cute::elect_one_sync()) {
      shared.barriers.init();
      init_barriers(shared.source_landed, 1);
      if constexpr (kSplitK > 1) {
        shared.partials_landed.init(1);
        shared.partials_landed.arrive_and_expect_tx(sizeof(shared.partials));
      }
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    } else if (warp == 1 && cute::elect_one_sync()) {
      LoaderB::prefetch_descriptions(params.maps, params.problem);
      LoaderA::prefetch_descriptions(params.maps, params.problem);
      params.epilogue.prefetch_descriptions();
    }
    __syncwarp();
  }

  __device__ static void run(Params const& params, Shared& shared) {
    constexpr bool kIsCluster = Scheduler::kClusterSize > 1;
    int const warp = __shfl_sync(~0u, threadIdx.x / 32, 0), role = warp - kConsumerThreads / 32;
    set_up(params, shared, warp);
    if constexpr (kIsCluster) cute::cluster_arrive_relaxed();
    Scheduler scheduler(params.problem, params.epilogue.operands.all, params.swizzle_size,
                        LoaderA::depth(params.problem));
    if (scheduler.first >= scheduler.count) return grid_dependency_wait();
    // The first tile is located while the barriers are set up, and the previous kernel runs.
    bool const is_second = kPingPong && warp / 4 == 1;
    Position tile = scheduler.corner(scheduler.first + is_second * scheduler.stride);
    locate_now(tile);
    __syncthreads();
    if constexpr (kIsCluster) cute::cluster_wait();

    if (role < 0) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      return consume(params, shared, scheduler, tile, warp);
    }
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (role == kA) {
      if constexpr (!kGathers) {
        if (cute::elect_one_sync()) produce<kA, LoaderA>(params, shared, scheduler, tile);
      }
    } else if (role == kB) {
      if (cute::elect_one_sync()) produce<kB, LoaderB>(params, shared, scheduler, tile);
    } else if constexpr (Tiling::kTransposers > 0) {
      transpose_stages(shared.stages, shared.barriers, scheduler, role - 2);
    } else if constexpr (kGathers) {
      LoaderA::gather(shared.stages, shared.barriers, scheduler, params.epilogue.operands.all,
                      threadIdx.x - kConsumerThreads - 64);
    }
  }

  static cudaError_t launch(Call const& call) {
    using Launch = Launcher<HopperGemm, Scheduler::kClusterSize>;
    static_assert(sizeof(Shared) <= 227 * 1024);
    Params params{{},
                  typename Epilogue::Params(call),
                  Problem(call),
                  int(call.runtime_setting),
                  {call.operands[kA].is_early, call.operands[kB].is_early}};
    if (params.problem.k == 0) return kDeclined;
    int capacity;
    dim3 grid;
    TVM_CUTLASS_TRY(Launch::capacity(capacity));
    TVM_CUTLASS_TRY(Scheduler::grid_for(params.problem, params.swizzle_size, capacity, grid));
    params.starts_early = 2 * int64_t(grid.x) * grid.z <= capacity * Scheduler::kClusterSize;
    TVM_CUTLASS_TRY(LoaderA::describe(params.maps, call, params.problem));
    TVM_CUTLASS_TRY(LoaderB::describe(params.maps, call, params.problem));
    TVM_CUTLASS_TRY(params.epilogue.describe());
    if constexpr (!Config::kFusesMoments) TVM_CUTLASS_TRY(launch_moments<Config>(call));
    return Launch::launch(grid, call.stream, params);
  }
};

}  // namespace tvm_cutlass
