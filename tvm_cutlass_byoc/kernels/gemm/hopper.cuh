// Hopper's GEMM. A thread for each operand feeds a pipeline by TMA, and warpgroups drain it
// with wgmma.
//
// The warpgroups either share each tile, or take tiles in turn ("ping-pong"), so that one's
// epilogue hides behind the other's main loop. The blocks of a cluster either share loads by
// multicast, or each sum a part of K, or both. A block stays resident and walks over tiles unless K
// is split.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/common/wgmma.cuh"
#include "kernels/convolution/hopper.cuh"
#include "kernels/gemm/hopper_epilogue.cuh"
#include "kernels/gemm/hopper_stages.cuh"

namespace tvm_cutlass {

// Longer runs would spread the blocks over more rows of A than L2 holds.
constexpr int kMomentsRun = 6;  // For each warpgroup that takes tiles of its own.

template <class Config, class Tree,
          template <class, class, int, int> class AnyEpilogue = HopperEpilogue>
struct HopperGemm : Config {
  using Config::kClusterM, Config::kClusterN, Config::kSplitK, Config::kConsumers;
  using Config::kPingPong, Config::kStages, Config::kTileM, Config::kTileN;
  using Atom = typename Config::Atom;
  using Register = std::remove_extent_t<typename Atom::CRegisters>;

  static constexpr int kElementBytes = sizeof(typename Config::A);
  static constexpr int kTileK = kTileRowBytes / kElementBytes;
  static constexpr int kStepsPerTile = 4;  // A wgmma is 32 bytes deep.
  static constexpr int kTileWarpgroups =
      kPingPong ? 1 : kConsumers;  // Warpgroups that share a tile.
  // The wgmma atoms that each warpgroup issues for a tile, one below the other.
  static constexpr int kAtoms = kTileM / kTileWarpgroups / kAtomRows;
  static constexpr int kWidth = kTileN / kSplitK;  // The columns that this block finishes.
  static constexpr int kClusterSize = kClusterM * kClusterN * kSplitK;
  static constexpr int kPeers = kClusterM + kClusterN - 1;  // Blocks that load into a stage.
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kSumsPerResult = Config::kPaired ? 2 : 1;
  using Epilogue = AnyEpilogue<Config, Tree, kAtoms, kWidth / kSumsPerResult>;
  static constexpr int kPanels = Epilogue::kPanels;
  // Past 168 registers a thread, consumers need those of a whole producer warpgroup.
  static constexpr bool kMovesRegisters =
      kConsumers == 2 && (kAtoms * kTileN * (Config::kPromotes ? 2 : 1) >= 256 || kPanels > 1);
  // wgmma reads a 32-bit operand only along K. Two more warps transpose any other.
  static constexpr bool kNeedsTransposeA = Config::kTransposedA && kElementBytes == 4;
  static constexpr bool kNeedsTransposeB = Config::kTransposedB && kElementBytes == 4;
  static constexpr int kTransposers = kNeedsTransposeA || kNeedsTransposeB ? 2 : 0;
  // One producer and two consumer warpgroups divide 504 registers a thread among them.
  static constexpr int kProducerRegisters = kTransposers ? 72 : 40;
  static constexpr int kConsumerRegisters = (504 - kProducerRegisters) / 2;
  static constexpr int kThreads =
      kConsumerThreads + (kMovesRegisters || kTransposers ? kWarpgroupThreads : 64);
  static_assert(kSplitK == 1 || !(kPingPong || Config::kFusesMoments));
  static_assert(kPanels == 1 || (kClusterSize == 1 && !Config::kTransposedB));

  static constexpr bool kIsConvolution = !std::is_void_v<typename Config::Patches>;
  using PatchLoader = TmaPatches<typename Config::Patches, kTileK>;
  using Sums = Register[kAtoms][kTileN / 2];
  using Tiles = Raster<kTileM * kClusterM, kTileN / kPanels * kClusterN>;
  using PipelineState = tvm_cutlass::PipelineState<kStages>;
  using Quad = Pack<Register, 4>;                     // A thread's share of 8 columns.
  static constexpr int kQuads = kAtoms * kWidth / 8;  // The quads that one thread finishes.

  struct Stage {
    uint8_t a[kTileM * kTileRowBytes], b[kTileN * kTileRowBytes];
  };

  struct Shared {
    Stage stages[kStages];
    typename Epilogue::Staging staging;
    Quad partials[kSplitK > 1 ? (kSplitK - 1) * kQuads * kConsumerThreads : 1];
    Barrier full[kStages], transposed[kStages], empty[kStages];
    Barrier source_landed[kConsumerThreads / 32], partials_landed;
  };

  struct Params {
    TensorMap maps[2], edges[2];  // An edge's box ends with its operand.
    typename Epilogue::Params epilogue;
    Problem problem;
    int swizzle_size;
    bool is_settled[2];
  };

  // This block's part of the work. Every block of a cluster makes the same number of steps.
  struct WorkList {
    int m_rank, n_rank, k_rank, depth, rows, inner;
    Tiles tiles;
    unsigned first, stride, count;

    __device__ explicit WorkList(Params const& params)
        : rows(params.problem.live_rows()),
          inner(params.problem.inner),
          tiles(rows, params.problem.n, params.swizzle_size) {
      int const rank = blockIdx.x % kClusterSize;
      m_rank = rank % kClusterM;
      n_rank = rank / kClusterM % kClusterN;
      k_rank = rank / (kClusterM * kClusterN);
      if constexpr (kIsConvolution) {
        depth = ceil_div(PatchLoader::kSteps, kSplitK);
      } else {
        depth = ceil_div(unsigned(params.problem.k), kTileK * kSplitK);
      }
      first = (blockIdx.z * gridDim.x + blockIdx.x) / kClusterSize;
      stride = gridDim.z * gridDim.x / kClusterSize;
      count = tiles.tiles() * params.problem.batch;
    }

    __device__ int rank(int m, int n, int k) const { return (k * kClusterN + n) * kClusterM + m; }

    // Numbers the tiles so that a block takes a run of neighbours, one after the other.
    __device__ unsigned in_runs(unsigned work) const {
      constexpr unsigned kRun = kMomentsRun * (kPingPong ? 2 : 1);
      unsigned const wave = work / stride, start = wave / kRun * kRun * stride;
      unsigned const left = min(count - start, kRun * stride);
      return start + first * (left / stride) + min(first, left % stride) + wave % kRun;
    }

    __device__ Position corner(unsigned work) const {
      unsigned const per_batch = tiles.tiles();
      // In row-major order such neighbours share their rows, whose moments are then found once.
      if (Config::kFusesMoments && kPanels == 1 && tiles.swizzle_size == 1) work = in_runs(work);
      if constexpr (kPanels > 1) {
        // A tile is as tall as its matrix, so a raster group is made of matrices, which then share
        // B.
        Tiles stacked = tiles;
        stacked.down = count / per_batch;
        Position const at = stacked.corner(work, 0, 1);
        return {at.row / kTileM, 0, 0, at.column};
      }
      Position at = tiles.corner(work % per_batch, work / per_batch, inner);
      at.row += m_rank * kTileM;
      at.column += n_rank * kTileN;
      return at;
    }
  };

  // Locating a tile takes several divisions. This keeps the compiler from putting them off.
  __device__ static void locate_now(Position& tile) {
    asm volatile("" : "+r"(tile.outer), "+r"(tile.inner), "+r"(tile.row), "+r"(tile.column));
  }

  // The assembler would put them off too, but it cannot know that no tile is negative.
  __device__ static void wait_after_locating(Position& tile) {
    locate_now(tile);
    if ((tile.outer | tile.inner | tile.row | tile.column) < 0) __nanosleep(0);
    grid_dependency_wait();
  }

  // TMA takes several times as long over a row of zeros as over one that it loads, and a ragged
  // tile would end last. So the rows past an edge are left as they are: their results are dropped.
  template <GemmOperand Which>
  static constexpr bool kStopsAtEdge = Which == kA ? !Config::kTransposedA && !kIsConvolution
                                                   : !Config::kTransposedB && kPanels == 1;

  // Patches have no box for an edge, but a lone tile's can be short.
  __host__ __device__ static int patch_rows(Problem const& problem) {
    return kClusterN == 1 && problem.m < kTileM ? problem.m : kTileM;
  }

  // Loads this block's part of each tile of one operand, for itself and the peers that share it.
  template <GemmOperand Which>
  __device__ static void produce(Params const& params, Shared& shared, WorkList const& work_list) {
    constexpr bool kIsA = Which == kA;
    constexpr int kRows = kIsA ? kTileM : kTileN, kParts = kIsA ? kClusterN : kClusterM;
    int const part = kIsA ? work_list.n_rank : work_list.m_rank;
    uint16_t peers = 0;
    for (int other = 0; kParts > 1 && other < kParts; ++other)
      peers |= 1 << work_list.rank(kIsA ? work_list.m_rank : other, kIsA ? other : work_list.n_rank,
                                   work_list.k_rank);

    constexpr int kPartRows = kRows / kParts;
    int const size = kIsA ? params.problem.m : params.problem.n;
    Position tile = work_list.corner(work_list.first);
    if (kStopsAtEdge<Which> && size % kPartRows) params.edges[Which].prefetch_description();
    // Weights start on their way while the previous kernel is still running.
    if (!params.is_settled[Which]) wait_after_locating(tile);
    PipelineState state;
    for (unsigned work = work_list.first;; tile = work_list.corner(work)) {
      int const row = kIsA ? tile.row : tile.column;
      int present = kIsA && kIsConvolution ? patch_rows(params.problem) : kRows;
      if constexpr (kStopsAtEdge<Which>) present = min(max(size - row, 0), kRows);
      int const own = kStopsAtEdge<Which> ? present - part * kPartRows : kPartRows;
      TensorMap const& map = own < kPartRows ? params.edges[Which] : params.maps[Which];
      [[maybe_unused]] Pixel window;
      if constexpr (kIsA && kIsConvolution) {
        window = Config::Patches::corner(params.epilogue.operands.all[Config::Patches::kImage],
                                         row + part * kPartRows);
      }
#pragma unroll 1
      for (int step = 0; step < work_list.depth; ++step, state.advance()) {
        Barrier& landed = shared.full[state.stage];
        uint8_t* const rows = kIsA ? shared.stages[state.stage].a : shared.stages[state.stage].b;
        auto const load = [&](int first_row, Position at) {
          map.load(rows + first_row * kTileRowBytes, landed, at, peers);
        };
        int const whole_step = work_list.k_rank * work_list.depth + step;
        int k = whole_step * kTileK;
        if constexpr (kIsConvolution) k = PatchLoader::k_of(whole_step);
        shared.empty[state.stage].wait(state.phase ^ 1);
        landed.arrive_and_expect_tx(present * kTileRowBytes);
        if constexpr (kIsA && kIsConvolution) {
          PatchLoader::load(params.maps[kA], rows + part * kPartRows * kTileRowBytes, landed,
                            window, tile.inner, whole_step, peers);
        } else if constexpr (kIsA ? Config::kTransposedA : Config::kTransposedB) {
          // An operand that lies along M or N comes in square panels.
          int const skipped = part * (kTileK / kParts);
#pragma unroll
          for (int panel = 0; panel < kRows; panel += kTileK)
            load(panel + skipped, {tile.outer, tile.inner, k + skipped, row + panel});
        } else if constexpr (!kIsA && kPanels > 1) {
#pragma unroll
          for (int panel = 0; panel < kPanels; ++panel)
            load(panel * (kRows / kPanels), {tile.outer, panel, row, k});
        } else if (own > 0) {
          int const skipped = part * kPartRows;
          load(skipped, {tile.outer, tile.inner, row + skipped, k});
        }
      }
      if ((work += work_list.stride) >= work_list.count) break;
    }
    // Peers still signal these barriers, so the block must outlive their last reads.
    for (int stage = 0; kIsA && kPeers > 1 && stage < kStages; ++stage, state.advance())
      shared.empty[state.stage].wait(state.phase ^ 1);
  }

  __device__ static void transpose_stages(Shared& shared, WorkList const& work_list,
                                          int transposer) {
    constexpr int kFirst = kNeedsTransposeA ? 0 : kTileM,
                  kEnd = kTileM + (kNeedsTransposeB ? kTileN : 0);
    PipelineState state;
    for (unsigned work = work_list.first; work < work_list.count; work += work_list.stride) {
      for (int step = 0; step < work_list.depth; ++step, state.advance()) {
        auto* const rows = reinterpret_cast<uint8_t*>(&shared.stages[state.stage]);
        shared.full[state.stage].wait(state.phase);
#pragma unroll 1
        for (int row = kFirst + transposer * 32; row < kEnd; row += kTransposers * 32)
          transpose_panel(rows + row * kTileRowBytes);
        cutlass::arch::fence_view_async_shared();
        __syncwarp();
        if (threadIdx.x % 32 == 0) shared.transposed[state.stage].arrive();
      }
    }
  }

  // Starts the products of one stage.
  __device__ static void multiply(Sums& sums, uint64_t a, uint64_t b, bool adds) {
    constexpr int kAlongK = 32, kAcrossK = 16 * kTileRowBytes;
    fence_registers(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kStepsPerTile; ++step) {
      int const into_a = step * (Config::kTransposedA && !kNeedsTransposeA ? kAcrossK : kAlongK);
      int const into_b = step * (Config::kTransposedB && !kNeedsTransposeB ? kAcrossK : kAlongK);
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        wgmma<Atom>(sums[atom], adds || step > 0,
                    a + descriptor_step(atom * kAtomRows * kTileRowBytes + into_a),
                    b + descriptor_step(into_b));
      }
    }
    cute::warpgroup_commit_batch();
  }

  // Each block sends every other its columns, and adds what it gets to its own, in a fixed order.
  // The totals take the place of the first columns.
  __device__ static void exchange(Sums& sums, Shared& shared, WorkList const& work_list) {
    auto const quad = [&](int rank, int i) {
      return &sums[i / (kWidth / 8)][rank * (kWidth / 2) + i % (kWidth / 8) * 4];
    };
    auto const slot = [&](int sender, int i) {
      return &shared.partials[(sender * kQuads + i) * kConsumerThreads + threadIdx.x];
    };
#pragma unroll
    for (int to = 0; to < kSplitK; ++to) {
      auto const remote = [&](void* local) {
        return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local),
                                    work_list.rank(work_list.m_rank, work_list.n_rank, to));
      };
      if (to == work_list.k_rank) continue;
      uint32_t const start = remote(slot(work_list.k_rank - (work_list.k_rank > to), 0)),
                     barrier = remote(&shared.partials_landed);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        Register const* values = quad(to, i);
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
            "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(start + i * kConsumerThreads * 16),
            "r"(bit_cast<uint32_t>(values[0])), "r"(bit_cast<uint32_t>(values[1])),
            "r"(bit_cast<uint32_t>(values[2])), "r"(bit_cast<uint32_t>(values[3])), "r"(barrier)
            : "memory");
      }
    }
#pragma unroll
    for (int i = kQuads * 4; i < kSplitK * kQuads * 4; ++i) {
      // Given a plain choice, the compiler would index the sums at run time, in local memory.
      uint32_t own = bit_cast<uint32_t>(quad(0, i / 4 % kQuads)[i % 4]);
      asm("slct.b32.s32 %0, %1, %0, %2;"
          : "+r"(own)
          : "r"(bit_cast<uint32_t>(quad(i / 4 / kQuads, i / 4 % kQuads)[i % 4])),
            "r"(work_list.k_rank - i / 4 / kQuads));
      quad(0, i / 4 % kQuads)[i % 4] = bit_cast<Register>(own);
    }
    shared.partials_landed.wait(0);
#pragma unroll
    for (int i = 0; i < (kSplitK - 1) * kQuads; ++i) {
      Quad const part = load_pack<4>(slot(i / kQuads, i % kQuads)->values);
#pragma unroll
      for (int j = 0; j < 4; ++j) quad(0, i % kQuads)[j] += part[j];
    }
  }

  __device__ static void consume(Params const& params, Shared& shared, WorkList const& work_list,
                                 int warp) {
    int const group = warp / 4, lane = threadIdx.x % 32;
    int const first_row = kPingPong ? 0 : group * kAtoms * kAtomRows;
    uint64_t const a = tile_descriptor(shared.stages[0].a + first_row * kTileRowBytes);
    uint64_t const b = tile_descriptor(shared.stages[0].b);
    // One lane for each block that loads into this one's stages.
    int const peer = lane < kClusterM
                         ? work_list.rank(lane, work_list.n_rank, work_list.k_rank)
                         : work_list.rank(work_list.m_rank,
                                          (work_list.n_rank + lane - kClusterM + 1) % kClusterN,
                                          work_list.k_rank);
    auto const release = [&](int stage) {
      if constexpr (kPeers > 1) {
        shared.empty[stage].arrive(peer, lane < kPeers);
      } else if (lane == 0) {
        shared.empty[stage].arrive();
      }
    };
    Epilogue epilogue(params.epilogue, shared.staging, warp, shared.source_landed[warp],
                      work_list.rows, params.problem.n / kSumsPerResult);

    PipelineState state;
    unsigned work = work_list.first;
    if (kPingPong && group == 1) work += work_list.stride, state.skip(work_list.depth);
    // A block's first tile is located while the previous kernel is still running.
    Position at = work_list.corner(work);
    Moments<Config> moments[kAtoms * 2];
    bool has_new_rows = true;
    wait_after_locating(at);

    while (work < work_list.count) {
      int const top = at.row;
      at.row += first_row + warp % 4 * kWarpRows;
      at.column = unsigned(at.column + work_list.k_rank * kWidth) / kSumsPerResult;
      auto vectors = epilogue.load_vectors(at);
      if (has_new_rows) {
#pragma unroll
        for (auto& row : moments) row = {};
      }
      if (kPingPong && work != work_list.first)
        cutlass::arch::NamedBarrier::sync(kConsumerThreads, group);

      Sums sums, totals = {};
      int previous = 0, step = 0;
      // Were the loop allowed not to run, ptxas would copy the sums, and serialize every wgmma.
#pragma unroll 1
      do {
        (kTransposers ? shared.transposed : shared.full)[state.stage].wait(state.phase);
        uint64_t const offset = state.stage * descriptor_step(sizeof(Stage));
        multiply(sums, a + offset, b + offset, !Config::kPromotes && step > 0);
        if (step == 0) epilogue.request_source(at);
        if constexpr (Config::kFusesMoments) {
          // TMA can overtake a read in flight. These have landed by the next step, which releases.
          int const row = first_row + warp % 4 * kWarpRows;
          if (has_new_rows) add_rows(moments, shared.stages[state.stage].a + row * kTileRowBytes);
        }
        if constexpr (Config::kPromotes) {
          // Tensor cores keep only about 14 bits of an fp8 sum, so each stage's is added in fp32.
          cute::warpgroup_wait<0>();
          fence_registers(sums);
          release(state.stage);
#pragma unroll
          for (int i = 0; i < kAtoms * kTileN / 2; ++i)
            totals[i % kAtoms][i / kAtoms] += sums[i % kAtoms][i / kAtoms];
        } else {
          cute::warpgroup_wait<1>();
          if (step > 0) release(previous);
          previous = state.stage;
        }
        state.advance();
      } while (++step < work_list.depth);
      if constexpr (kPingPong) {
        if (work + work_list.stride < work_list.count)
          cutlass::arch::NamedBarrier::arrive(kConsumerThreads, 1 - group);
        state.skip(work_list.depth);
      }
      // The next tile is located while the last products run.
      work += work_list.stride * (kPingPong ? 2 : 1);
      Position next{};
      if (kSplitK == 1 && work < work_list.count) next = work_list.corner(work);
      locate_now(next);
      if constexpr (Config::kFusesMoments) {
        if (has_new_rows) epilogue.finish_moments(moments, params.problem, at);
        epilogue.take_moments(moments, vectors);
      }
      if constexpr (!Config::kPromotes) {
        cute::warpgroup_wait<0>();
        fence_registers(sums);
        release(previous);
      }

      Sums& results = Config::kPromotes ? totals : sums;
      if constexpr (kSplitK > 1) exchange(results, shared, work_list);
      epilogue.finish(results, vectors, at);
      if (kSplitK > 1) break;
      at = next;
      has_new_rows = kPanels > 1 || params.problem.batch > 1 || at.row != top;
    }
    epilogue.drain();
  }

  __device__ static void run(Params const& params, Shared& shared) {
    int const warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    constexpr int kProducerWarp = kConsumerThreads / 32;
    WorkList const work_list(params);
    if (work_list.first >= work_list.count) return grid_dependency_wait();

    if (warp == kProducerWarp && lane == 0) {
      params.maps[kB].prefetch_description();
      params.maps[kA].prefetch_description();
      params.epilogue.prefetch_descriptions();
    } else if (warp == 0) {
      if (lane < kStages)
        shared.full[lane].init(2), shared.empty[lane].init(kTileWarpgroups * 4 * kPeers);
      if (kTransposers && lane < kStages) shared.transposed[lane].init(kTransposers);
      if (lane < kProducerWarp) shared.source_landed[lane].init(1);
      if (kSplitK > 1 && lane == 0) {
        shared.partials_landed.init(1);
        shared.partials_landed.arrive_and_expect_tx(sizeof(shared.partials));
      }
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if constexpr (kClusterSize > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();

    if (warp >= kProducerWarp) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      int const role = warp - kProducerWarp;
      if (role == kA) {
        if (cute::elect_one_sync()) produce<kA>(params, shared, work_list);
      } else if (role == kB) {
        if (cute::elect_one_sync()) produce<kB>(params, shared, work_list);
      } else if constexpr (kTransposers > 0) {
        transpose_stages(shared, work_list, role - 2);
      }
    } else {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(params, shared, work_list, warp);
    }
  }

  template <GemmOperand Which>
  static cudaError_t describe(Params& params, Operand const& operand) {
    constexpr bool kIsTransposed = Which == kA ? Config::kTransposedA : Config::kTransposedB;
    constexpr int kRows = kIsTransposed ? kTileK : Which == kA ? kTileM : kTileN / kPanels;
    constexpr int kPartRows = kRows / (Which == kA ? kClusterN : kClusterM);
    auto const with_box = [&](TensorMap& map, int rows) {
      return map.describe(operand, kElementBytes, kIsTransposed ? kRow : kColumn, kTileRowBytes,
                          rows, kElementBytes == sizeof(float));
    };
    if (int const left = operand.size[kRow] % kPartRows; kStopsAtEdge<Which> && left > 0)
      TVM_CUTLASS_TRY(with_box(params.edges[Which], left));
    return with_box(params.maps[Which], kPartRows);
  }

  static cudaError_t launch(Call const& call) {
    using Launch = Launcher<HopperGemm, kClusterSize>;
    static_assert(kStages <= 32 && sizeof(Shared) <= 227 * 1024);
    Params params{{},
                  {},
                  typename Epilogue::Params(call),
                  Problem(call),
                  int(call.runtime_setting),
                  {call.operands[kA].settled, call.operands[kB].settled}};
    Problem const& problem = params.problem;
    int64_t const tiles = Tiles(problem.m, problem.n, params.swizzle_size).tiles();
    if (problem.k == 0 || tiles * problem.batch * kClusterSize > INT_MAX) return kDeclined;
    int capacity;
    TVM_CUTLASS_TRY(Launch::capacity(capacity));

    if constexpr (kIsConvolution) {
      TVM_CUTLASS_TRY(PatchLoader::describe(params.maps[kA], call.operands[Config::Patches::kImage],
                                            kElementBytes, patch_rows(problem) / kClusterN));
    } else {
      TVM_CUTLASS_TRY(describe<kA>(params, call.operands[kA]));
    }
    TVM_CUTLASS_TRY(describe<kB>(params, call.operands[kB]));
    TVM_CUTLASS_TRY(params.epilogue.describe());

    if constexpr (!Config::kFusesMoments) TVM_CUTLASS_TRY(launch_moments<Config>(call));
    dim3 grid(tiles * kClusterSize, 1, problem.batch);
    if (kSplitK == 1 && tiles * problem.batch > capacity) {
      // As few blocks as need no more waves have equal runs, which then cross fewer rows.
      if (Config::kFusesMoments && params.swizzle_size == 1)
        capacity = ceil_div(tiles * problem.batch, ceil_div(tiles * problem.batch, capacity));
      grid = dim3(capacity * kClusterSize);
    } else if (problem.batch > kMaxGridZ) {
      grid = dim3(tiles * problem.batch * kClusterSize);
    }
    return Launch::launch(grid, call.stream, params);
  }
};

}  // namespace tvm_cutlass
