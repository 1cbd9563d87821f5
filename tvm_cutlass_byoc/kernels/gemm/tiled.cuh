// A GEMM of one tile a block, whose main loop leaves its accumulators in shared memory.
//
// K may be cut into slices. Their sums go to the workspace, and a second kernel adds them in a
// fixed order before the epilogue, so results repeat exactly and the workspace needs no reset.
#pragma once

#include "kernels/gemm/groups.cuh"
#include "kernels/gemm/moments.cuh"

namespace tvm_cutlass {

template <class Config>
struct TiledParams {
  Operands<Config::kOperands> operands;
  Problem problem;
  typename Config::Accumulator* partials;  // (slice, batch, m, n)
  int slices, slice_depth;
  bool is_vectorized;

  __host__ __device__ int64_t outputs() const { return problem.batch * problem.m * problem.n; }
};

template <class Config, class Tree>
struct SumSlices {
  using Accumulator = typename Config::Accumulator;
  using Params = TiledParams<Config>;
  static constexpr int kWarps = 8, kThreads = kWarps * 32, kBlocksPerSm = 1;
  using Shared = Accumulator[kWarps][32];

  // Each lane takes an element. Where the slices are many, the warps of a block divide them.
  __host__ __device__ static int sharers(Params const& params) {
    return params.slices > 16 ? kWarps : 1;
  }

  static cudaError_t launch(Params const& params, cudaStream_t stream) {
    int const blocks = ceil_div(params.outputs(), kThreads / sharers(params));
    return Launcher<SumSlices>::launch(blocks, stream, params);
  }

  __device__ static void run(Params const& params, Shared& shared) {
    int const warp = threadIdx.x / 32, lane = threadIdx.x % 32, outputs = params.outputs();
    int const warps = sharers(params), first = warp % warps;
    int const element = (blockIdx.x * kWarps + warp) / warps * 32 + lane;
    Problem const& problem = params.problem;
    int const row = element / problem.n, batch = row / problem.m;
    Position const at{batch / problem.inner, batch % problem.inner, row % problem.m,
                      element % problem.n};
    launch_dependents();
    grid_dependency_wait();
    Accumulator sum = 0;
#pragma unroll 8
    for (int slice = first; slice < params.slices && element < outputs; slice += warps)
      sum += params.partials[slice * outputs + element];
    shared[warp][lane] = sum;
    __syncthreads();
    if (first > 0 || element >= outputs) return;
    for (int other = 1; other < warps; ++other) sum += shared[other][lane];
    Evaluator<Tree>::run(params.operands.all, at, Pack<Accumulator, 1>{sum});
  }
};

// Runs a tree on the accumulators of a tile in shared memory, or stores a slice's partial sums.
template <class Config, class Tree, int Threads>
struct SharedMemoryEpilogue {
  using Accumulator = typename Config::Accumulator;
  using Params = TiledParams<Config>;
  using Evaluate = Evaluator<Tree>;
  static constexpr int kPitch = Config::kTileN + 8;  // Neighbouring rows start in different banks.
  static constexpr int kPerResult = kColumnsPerResult<Config>;
  static constexpr int kVector =
      std::min<int>(16 / sizeof(typename Evaluate::template Output<0>::Element), 8);

  static bool can_vectorize(Call const& call, Problem const& problem) {
    return problem.n % kVector == 0 && Evaluate::allows(call.operands, kVector);
  }

  __device__ static void finish(Params const& params, Accumulator const* tile, Position corner,
                                int slice, int64_t batch, int m, int n) {
    Problem const& problem = params.problem;
    auto const evaluate = [&](Position at, auto const& sums) {
      Evaluate::run(params.operands.all, at, sums);
    };
    if (params.slices > 1) {
      Accumulator* partials = params.partials + (slice * problem.batch + batch) * problem.m * n;
      write_tile<1>(tile, corner, m, n, [&](Position at, auto const& sums) {
        if constexpr (!Config::kPaired) partials[at.row * n + at.column] = sums[0];
      });
    } else if (params.is_vectorized) {
      write_tile<kVector>(tile, corner, m, n, evaluate);
    } else {
      write_tile<1>(tile, corner, m, n, evaluate);
    }
  }

  // A gated GEMM has one slice.
  static cudaError_t sum_slices(Params const& params, cudaStream_t stream) {
    if constexpr (!Config::kPaired) {
      if (params.slices > 1) return SumSlices<Config, Tree>::launch(params, stream);
    }
    return cudaSuccess;
  }

 private:
  template <int N, class Write>
  __device__ static void write_tile(Accumulator const* tile, Position corner, int m, int n,
                                    Write write) {
    constexpr int kWidth = Config::kTileN / kPerResult;
#pragma unroll 2
    for (int i = threadIdx.x * N; i < Config::kTileM * kWidth; i += Threads * N) {
      int const row = i / kWidth, column = i % kWidth;
      Position const at{corner.outer, corner.inner, corner.row + row,
                        corner.column / kPerResult + column};
      if (at.row < m && at.column < n / kPerResult)
        write(at, load_sums<N>(tile + row * kPitch, column));
    }
  }

  template <int N>
  __device__ static auto load_sums(Accumulator const* row, int column) {
    if constexpr (Config::kPaired) {
      row += column + column / kPairedRun * kPairedRun;
      auto const first = load_pack<N>(row), second = load_pack<N>(row + kPairedRun);
      Pack<Paired<Accumulator>, N> both;
#pragma unroll
      for (int i = 0; i < N; ++i) both[i] = {first[i], second[i]};
      return both;
    } else {
      return load_pack<N>(row + column);
    }
  }
};

// The main loop loads its own operands. With `LoopWaits`, it also waits for the previous kernel.
template <class Config, class Tree, class MainLoop, bool LoopWaits = false,
          class Epilogue = SharedMemoryEpilogue<Config, Tree, MainLoop::kThreads>>
struct TiledGemm {
  using Accumulator = typename Config::Accumulator;
  using Params = TiledParams<Config>;
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kPitch = Epilogue::kPitch;
  static constexpr int kThreads = MainLoop::kThreads, kBlocksPerSm = 1, kSwizzleSize = 8;
  using Tiles = Raster<kTileM, kTileN>;
  using Groups = GroupedTiles<typename Config::End, kTileM, kTileN>;

  union Shared {
    typename MainLoop::Shared main_loop;
    Accumulator sums[kTileM * kPitch];
  };

  __device__ static void run(Params const& params, Shared& shared) {
    Problem const& problem = params.problem;
    Operand const* operands = params.operands.all;
    int const slice = blockIdx.y, first_k = slice * params.slice_depth;
    int const last_k = first_k + min(params.slice_depth, problem.k - first_k);
    if constexpr (!LoopWaits) grid_dependency_wait();
    auto const compute = [&](Position corner, int64_t batch, int m) {
      MainLoop::template run<kPitch>(operands, corner, first_k, last_k, shared.main_loop,
                                     shared.sums);
      __syncthreads();
      Epilogue::finish(params, shared.sums, corner, slice, batch, m, problem.n);
      __syncthreads();
    };
    if constexpr (kIsGrouped<Config>) {
      static_assert(!LoopWaits);
      Groups groups(problem, operands[kEnds], kSwizzleSize);
      if (blockIdx.x >= groups.count()) return;
      Position const corner = groups.corner(blockIdx.x);
      compute(corner, 0, groups.end());
    } else {
      int const m = problem.live_rows();
      for (int64_t batch = blockIdx.z; batch < problem.batch; batch += gridDim.z) {
        Position const corner =
            Tiles(problem.m, problem.n, kSwizzleSize).corner(blockIdx.x, batch, problem.inner);
        if (corner.row >= m) return grid_dependency_wait();
        compute(corner, batch, m);
      }
    }
  }

  // The runtime setting is the most slices to cut K into; the workspace may allow fewer.
  static cudaError_t launch(Call const& call) {
    Params params{Operands<Config::kOperands>(call), Problem(call),
                  static_cast<Accumulator*>(call.workspace)};
    Problem const& problem = params.problem;
    int64_t tiles = Tiles(problem.m, problem.n, kSwizzleSize).tiles(), batch = problem.batch;
    if constexpr (kIsGrouped<Config>) tiles = Groups::most(problem), batch = 1;
    if (!MainLoop::takes(call.operands) || tiles > INT_MAX || batch > INT_MAX) return kDeclined;
    int64_t const room = call.workspace_bytes / sizeof(Accumulator) / params.outputs();
    int const steps = std::max<int>(ceil_div(int64_t(problem.k), MainLoop::kTileK), 1);
    int const steps_per_slice = ceil_div(steps, std::clamp<int64_t>(room, 1, call.runtime_setting));
    params.slices = ceil_div(steps, steps_per_slice);
    params.slice_depth = steps_per_slice * MainLoop::kTileK;
    params.is_vectorized = Epilogue::can_vectorize(call, problem);

    dim3 const grid(tiles, params.slices, std::min<int64_t>(batch, kMaxGridZ));
    TVM_CUTLASS_TRY(launch_moments<Config>(call));
    TVM_CUTLASS_TRY(Launcher<TiledGemm>::launch(grid, call.stream, params));
    return Epilogue::sum_slices(params, call.stream);
  }
};

}  // namespace tvm_cutlass
