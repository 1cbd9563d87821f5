// Hopper's GEMM. One thread feeds a ring of stages by TMA, and warpgroups drain it with wgmma.
//
// The warpgroups either share each tile, or take tiles in turn ("ping-pong"), so that one's
// epilogue hides behind the other's main loop. The blocks of a cluster either share loads by
// multicast, or each sum a part of K, or both. A block stays resident and walks over tiles unless K
// is split.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/hopper_epilogue.cuh"

namespace tvm_cutlass {

template <class Config, class Tree>
struct HopperGemm : Config {
  using Config::kClusterM, Config::kClusterN, Config::kSplitK, Config::kConsumers;
  using Config::kPingPong, Config::kStages, Config::kTileM, Config::kTileN;
  using Atom = typename Config::Atom;
  using Register = std::remove_extent_t<typename Atom::CRegisters>;

  static constexpr int kElementBytes = sizeof(typename Config::A);
  static constexpr int kTileK = kTileRowBytes / kElementBytes;
  static constexpr int kStepsPerTile = 4;                       // A wgmma is 32 bytes deep.
  static constexpr int kSharers = kPingPong ? 1 : kConsumers;   // Warpgroups on one tile.
  static constexpr int kAtoms = kTileM / kSharers / kAtomRows;  // For each of them.
  static constexpr int kWidth = kTileN / kSplitK;  // The columns that this block finishes.
  static constexpr int kClusterSize = kClusterM * kClusterN * kSplitK;
  static constexpr int kPeers = kClusterM + kClusterN - 1;  // Blocks that load into a stage.
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  // Past 168 registers a thread, consumers need those of a whole producer warpgroup.
  static constexpr bool kMovesRegisters =
      kConsumers == 2 && kAtoms * kTileN * (Config::kPromotes ? 2 : 1) >= 256;
  static constexpr int kThreads = kConsumerThreads + (kMovesRegisters ? kWarpgroupThreads : 32);
  static_assert(kSplitK == 1 || !kPingPong);

  using Sums = Register[kAtoms][kTileN / 2];
  using Epilogue = HopperEpilogue<Config, Tree, kAtoms, kWidth>;
  using Tiles = Raster<kTileM * kClusterM, kTileN * kClusterN>;
  using Quad = Pack<Register, 4>;  // A thread's share of 8 columns.

  struct Stage {
    uint8_t a[kTileM * kTileRowBytes], b[kTileN * kTileRowBytes];
  };

  struct Shared {
    Stage stages[kStages];
    typename Epilogue::Staging staging[kConsumerThreads / 32];
    Quad partials[kSplitK > 1 ? kSplitK * kAtoms * (kWidth / 8) * kConsumerThreads : 1];
    Barrier full[kStages], empty[kStages], source_landed[kConsumerThreads / 32], partials_landed;
  };

  struct Params {
    TensorMap a, b;
    typename Epilogue::Params epilogue;
    Problem problem;
    int band;
    bool b_is_constant;
  };

  // A place in the ring of stages.
  struct Cursor {
    int stage = 0, phase = 0;
    __device__ void advance() {
      if (++stage == kStages) stage = 0, phase ^= 1;
    }
    __device__ void skip(int count) {
      phase ^= (stage + count) / kStages & 1;
      stage = (stage + count) % kStages;
    }
  };

  // This block's part of the work. Every block of a cluster makes the same number of steps.
  struct Share {
    int m_rank, n_rank, k_rank, depth, rows, inner;
    Tiles tiles;
    unsigned first, stride, count;

    __device__ explicit Share(Params const& params)
        : rows(params.problem.live_rows()),
          inner(params.problem.inner),
          tiles(rows, params.problem.n, params.band) {
      int const rank = blockIdx.x % kClusterSize;
      m_rank = rank % kClusterM;
      n_rank = rank / kClusterM % kClusterN;
      k_rank = rank / (kClusterM * kClusterN);
      depth = ceil_div(unsigned(params.problem.k), kTileK * kSplitK);
      first = (blockIdx.z * gridDim.x + blockIdx.x) / kClusterSize;
      stride = gridDim.z * gridDim.x / kClusterSize;
      count = tiles.tiles() * params.problem.batch;
    }

    __device__ int rank(int m, int n, int k) const { return (k * kClusterN + n) * kClusterM + m; }

    __device__ Position corner(unsigned work) const {
      unsigned const per_batch = tiles.tiles();
      Position at = tiles.corner(work % per_batch, work / per_batch, inner);
      at.row += m_rank * kTileM;
      at.column += n_rank * kTileN;
      return at;
    }
  };

  // Calls `move(offset in the stage, position)` for this block's boxes of a tile of `Rows`, of
  // which it loads one part in `Parts`. An operand that lies along M or N comes in 64x64 panels.
  template <bool Transposed, int Rows, int Parts, class Move>
  __device__ static void for_each_box(Position at, int row, int k, int part, Move move) {
    if constexpr (Transposed) {
#pragma unroll
      for (int panel = 0; panel < Rows; panel += 64) {
        int const skipped = part * (kTileK / Parts);
        move((panel + skipped) * kTileRowBytes, {at.outer, at.inner, k + skipped, row + panel});
      }
    } else {
      int const skipped = part * (Rows / Parts);
      move(skipped * kTileRowBytes, {at.outer, at.inner, row + skipped, k});
    }
  }

  __device__ static void produce(Params const& params, Shared& shared, Share const& share) {
    uint16_t same_rows = 0, same_columns = 0;
    for (int n = 0; kClusterN > 1 && n < kClusterN; ++n)
      same_rows |= 1 << share.rank(share.m_rank, n, share.k_rank);
    for (int m = 0; kClusterM > 1 && m < kClusterM; ++m)
      same_columns |= 1 << share.rank(m, share.n_rank, share.k_rank);
    auto const k_of = [&](int step) { return (share.k_rank * share.depth + step) * kTileK; };
    auto const load_a = [&](Position tile, int step, int stage) {
      for_each_box<Config::kTransposedA, kTileM, kClusterN>(
          tile, tile.row, k_of(step), share.n_rank, [&](int offset, Position at) {
            params.a.load(shared.stages[stage].a + offset, shared.full[stage], at, same_rows);
          });
    };
    auto const load_b = [&](Position tile, int step, int stage) {
      shared.full[stage].arrive_and_expect_tx(sizeof(Stage));
      for_each_box<Config::kTransposedB, kTileN, kClusterM>(
          tile, tile.column, k_of(step), share.m_rank, [&](int offset, Position at) {
            params.b.load(shared.stages[stage].b + offset, shared.full[stage], at, same_columns);
          });
    };

    // Weights start on their way while the previous kernel is still running.
    Position tile = share.corner(share.first);
    int early = params.b_is_constant ? min(kStages, share.depth) : 0;
    for (int step = 0; step < early; ++step) load_b(tile, step, step);
    wait_for_previous_kernel();

    Cursor cursor;
    for (int step = 0; step < early; ++step, cursor.advance()) load_a(tile, step, step);
    for (unsigned work = share.first;; tile = share.corner(work), early = 0) {
      for (int step = early; step < share.depth; ++step, cursor.advance()) {
        shared.empty[cursor.stage].wait(cursor.phase ^ 1);
        load_b(tile, step, cursor.stage);
        load_a(tile, step, cursor.stage);
      }
      if ((work += share.stride) >= share.count) break;
    }
    // Peers still signal these barriers, so the block must outlive their last reads.
    for (int stage = 0; kPeers > 1 && stage < kStages; ++stage, cursor.advance())
      shared.empty[cursor.stage].wait(cursor.phase ^ 1);
  }

  // Starts the products of one stage.
  __device__ static void multiply(Sums& sums, uint64_t a, uint64_t b, bool adds) {
    constexpr int kAlongK = 32, kAcrossK = 16 * kTileRowBytes;
    pin(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kStepsPerTile; ++step) {
      int const into_a = step * (Config::kTransposedA ? kAcrossK : kAlongK);
      int const into_b = step * (Config::kTransposedB ? kAcrossK : kAlongK);
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        wgmma<Atom>(sums[atom], adds || step > 0,
                    a + descriptor_step(atom * kAtomRows * kTileRowBytes + into_a),
                    b + descriptor_step(into_b));
      }
    }
    cute::warpgroup_commit_batch();
  }

  // Each block sends every other its columns, and adds up its own in the order of the ranks.
  __device__ static void exchange(Sums& sums, Shared& shared, Share const& share) {
    auto const slot = [&](int from, int atom, int quad) {
      return &shared.partials[((from * kAtoms + atom) * (kWidth / 8) + quad) * kConsumerThreads +
                              threadIdx.x];
    };
#pragma unroll
    for (int to = 0; to < kSplitK; ++to) {
      int const rank = share.rank(share.m_rank, share.n_rank, to);
      auto const remote = [&](void* local) {
        return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
      };
      uint32_t const start = remote(slot(share.k_rank, 0, 0)),
                     barrier = remote(&shared.partials_landed);
#pragma unroll
      for (int i = 0; i < kAtoms * (kWidth / 8); ++i) {
        Register const* quad = &sums[i / (kWidth / 8)][to * (kWidth / 2) + i % (kWidth / 8) * 4];
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
            "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(start + i * kConsumerThreads * 16),
            "r"(bit_cast<uint32_t>(quad[0])), "r"(bit_cast<uint32_t>(quad[1])),
            "r"(bit_cast<uint32_t>(quad[2])), "r"(bit_cast<uint32_t>(quad[3])), "r"(barrier)
            : "memory");
      }
    }
    shared.partials_landed.wait(0);
#pragma unroll
    for (int i = 0; i < kAtoms * (kWidth / 8); ++i) {
      int const atom = i / (kWidth / 8), quad = i % (kWidth / 8);
#pragma unroll
      for (int from = 0; from < kSplitK; ++from) {
        Quad const part = load_pack<4>(slot(from, atom, quad)->values);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          sums[atom][quad * 4 + j] = from ? sums[atom][quad * 4 + j] + part[j] : part[j];
      }
    }
  }

  __device__ static void consume(Params const& params, Shared& shared, Share const& share,
                                 int warp) {
    int const group = warp / 4, lane = threadIdx.x % 32;
    int const first_row = kPingPong ? 0 : group * kAtoms * kAtomRows;
    uint64_t const a = tile_descriptor(shared.stages[0].a + first_row * kTileRowBytes);
    uint64_t const b = tile_descriptor(shared.stages[0].b);
    // One lane for each block that loads into this one's stages.
    int const peer =
        lane < kClusterM
            ? share.rank(lane, share.n_rank, share.k_rank)
            : share.rank(share.m_rank, (share.n_rank + lane - kClusterM + 1) % kClusterN,
                         share.k_rank);
    auto const release = [&](int stage) {
      if constexpr (kPeers > 1) {
        shared.empty[stage].arrive(peer, lane < kPeers);
      } else if (lane == 0) {
        shared.empty[stage].arrive();
      }
    };
    Epilogue epilogue{params.epilogue, shared.staging[warp], shared.source_landed[warp], share.rows,
                      params.problem.n};

    Cursor cursor;
    unsigned work = share.first;
    if (kPingPong && group == 1) work += share.stride, cursor.skip(share.depth);
    // A block's first tile is located while the previous kernel is still running.
    Position at = share.corner(work);
    wait_for_previous_kernel();

    while (work < share.count) {
      at.row += first_row + warp % 4 * 16;
      at.column += share.k_rank * kWidth;
      auto const vectors = epilogue.load_vectors(at);
      if (kPingPong && work != share.first)
        cutlass::arch::NamedBarrier::sync(kConsumerThreads, group);

      Sums sums, totals = {};
      int previous = 0;
      for (int step = 0; step < share.depth; ++step, cursor.advance()) {
        shared.full[cursor.stage].wait(cursor.phase);
        uint64_t const offset = cursor.stage * descriptor_step(sizeof(Stage));
        multiply(sums, a + offset, b + offset, !Config::kPromotes && step > 0);
        if (step == 0) epilogue.request_source(at);
        if constexpr (Config::kPromotes) {
          // Tensor cores keep only about 14 bits of an fp8 sum, so each stage's is added in fp32.
          cute::warpgroup_wait<0>();
          pin(sums);
          release(cursor.stage);
#pragma unroll
          for (int i = 0; i < kAtoms * kTileN / 2; ++i)
            totals[i % kAtoms][i / kAtoms] += sums[i % kAtoms][i / kAtoms];
        } else {
          cute::warpgroup_wait<1>();
          if (step > 0) release(previous);
          previous = cursor.stage;
        }
      }
      if constexpr (kPingPong) {
        if (work + share.stride < share.count)
          cutlass::arch::NamedBarrier::arrive(kConsumerThreads, 1 - group);
        cursor.skip(share.depth);
      }
      if constexpr (!Config::kPromotes) {
        cute::warpgroup_wait<0>();
        pin(sums);
        release(previous);
      }

      Sums& results = Config::kPromotes ? totals : sums;
      if constexpr (kSplitK > 1) exchange(results, shared, share);
      epilogue.finish(results, vectors, at);
      if (kSplitK > 1 || (work += share.stride * (kPingPong ? 2 : 1)) >= share.count) break;
      at = share.corner(work);
    }
    epilogue.drain();
  }

  __device__ static void run(Params const& params, Shared& shared) {
    int const warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    constexpr int kProducerWarp = kConsumerThreads / 32;
    Share const share(params);
    if (share.first >= share.count) return wait_for_previous_kernel();

    if (warp == kProducerWarp && lane == 0) {
      params.b.prefetch_description();
      params.a.prefetch_description();
      params.epilogue.prefetch_descriptions();
    } else if (warp == 0) {
      if (lane < kStages) shared.full[lane].init(1), shared.empty[lane].init(kSharers * 4 * kPeers);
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
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp == kProducerWarp && cute::elect_one_sync()) produce(params, shared, share);
    } else {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
      consume(params, shared, share, warp);
    }
  }

  static cudaError_t launch(Call const& call) {
    using Launch = Launcher<HopperGemm, kClusterSize>;
    static_assert(kStages <= 32 && sizeof(Shared) <= 227 * 1024);
    Params params{{},
                  {},
                  typename Epilogue::Params(call),
                  Problem(call),
                  int(call.knob),
                  call.operands[kB].constant};
    Problem const& problem = params.problem;
    int64_t const tiles = Tiles(problem.m, problem.n, params.band).tiles();
    if (problem.k == 0 || tiles * problem.batch * kClusterSize > INT_MAX) return kDeclined;
    int capacity;
    TVM_CUTLASS_TRY(Launch::capacity(capacity));

    auto const describe = [](TensorMap& map, Operand const& operand, bool transposed, int rows,
                             int parts) {
      return map.describe(operand, kElementBytes, transposed ? kRow : kColumn, kTileRowBytes,
                          (transposed ? kTileK : rows) / parts, kElementBytes == sizeof(float));
    };
    TVM_CUTLASS_TRY(describe(params.a, call.operands[kA], Config::kTransposedA, kTileM, kClusterN));
    TVM_CUTLASS_TRY(describe(params.b, call.operands[kB], Config::kTransposedB, kTileN, kClusterM));
    TVM_CUTLASS_TRY(params.epilogue.describe());

    dim3 grid(tiles * kClusterSize, 1, problem.batch);
    if (kSplitK == 1 && tiles * problem.batch > capacity) {
      grid = dim3(capacity * kClusterSize);
    } else if (problem.batch > kMaxGridZ) {
      grid = dim3(tiles * problem.batch * kClusterSize);
    }
    return Launch::launch(grid, call.stream, params);
  }
};

}  // namespace tvm_cutlass
