// The tile scheduler of a persistent GEMM: which tiles a block takes, and in what order.
#pragma once

#include "kernels/gemm/groups.cuh"

namespace tvm_cutlass {

// Longer runs would spread the blocks over more rows of A than L2 holds.
constexpr int kRunLength = 6;  // Tiles, for each warpgroup that takes its own.

// Every block of a cluster takes the same number of tiles, and of steps in each. With `InRuns`, a
// block takes runs of neighbours in row-major order, which share their rows of A.
template <class Config, bool InRuns, int Columns = Config::kTileN>
struct TileScheduler {
  static constexpr int kClusterM = Config::kClusterM, kClusterN = Config::kClusterN;
  static constexpr int kClusterSize = kClusterM * kClusterN * Config::kSplitK;
  using Tiles = Raster<Config::kTileM * kClusterM, Columns * kClusterN>;

  int m_rank, n_rank, k_rank, depth, rows, inner;
  Tiles tiles;
  unsigned first, stride, count;

  // `depth` is the number of steps that a block makes along K.
  __device__ TileScheduler(Problem const& problem, Operand const*, int swizzle_size, int depth)
      : depth(depth),
        rows(problem.live_rows()),
        inner(problem.inner),
        tiles(rows, problem.n, swizzle_size) {
    int const rank = blockIdx.x % kClusterSize;
    m_rank = rank % kClusterM;
    n_rank = rank / kClusterM % kClusterN;
    k_rank = rank / (kClusterM * kClusterN);
    first = (blockIdx.z * gridDim.x + blockIdx.x) / kClusterSize;
    stride = gridDim.z * gridDim.x / kClusterSize;
    count = tiles.tiles() * problem.batch;
  }

  __device__ int rank(int m, int n, int k) const { return (k * kClusterN + n) * kClusterM + m; }

  __device__ Position corner(unsigned work) const {
    unsigned const per_batch = tiles.tiles();
    if (InRuns && tiles.swizzle_size == 1) work = in_runs(work);
    // Each division delays a block's first load by some hundred cycles, so one matrix skips two.
    Position at = count == per_batch ? tiles.corner(work)
                                     : tiles.corner(work % per_batch, work / per_batch, inner);
    at.row += m_rank * Config::kTileM;
    at.column += n_rank * Config::kTileN;
    return at;
  }

  __device__ static bool shares_rows(Problem const& problem, int top, Position next) {
    return problem.batch <= 1 && next.row == top;
  }

  // `capacity` is the number of clusters that the GPU holds at once.
  static cudaError_t grid_for(Problem const& problem, int swizzle_size, int capacity, dim3& grid) {
    int64_t const tiles = Tiles(problem.m, problem.n, swizzle_size).tiles();
    int64_t const count = tiles * problem.batch;
    if (count * kClusterSize > INT_MAX) return kDeclined;
    grid = dim3(tiles * kClusterSize, 1, problem.batch);
    if (Config::kSplitK == 1 && count > capacity) {
      // The fewest blocks that need no more waves have equal runs, which cross fewer rows.
      if (InRuns && swizzle_size == 1) capacity = ceil_div(count, ceil_div(count, capacity));
      grid = dim3(capacity * kClusterSize);
    } else if (problem.batch > kMaxGridZ) {
      grid = dim3(count * kClusterSize);
    }
    return cudaSuccess;
  }

 private:
  __device__ unsigned in_runs(unsigned work) const {
    constexpr unsigned kRun = kRunLength * (Config::kPingPong ? 2 : 1);
    unsigned const wave = work / stride, start = wave / kRun * kRun * stride;
    unsigned const left = min(count - start, kRun * stride);
    return start + first * (left / stride) + min(first, left % stride) + wave % kRun;
  }
};

// A grouped GEMM's scheduler. Its `rows` end with the group of the last tile that it located.
template <class Config>
struct GroupedScheduler : TileScheduler<Config, false> {
  using Base = TileScheduler<Config, false>;
  using Groups = GroupedTiles<typename Config::End, Config::kTileM * Config::kClusterM,
                              Config::kTileN * Config::kClusterN>;
  static_assert(Config::kSplitK == 1 && !Config::kFusesMoments);

  Groups groups;

  __device__ GroupedScheduler(Problem const& problem, Operand const* operands, int swizzle_size,
                              int depth)
      : Base(problem, operands, swizzle_size, depth),
        groups(problem, (grid_dependency_wait(), operands[kEnds]), swizzle_size) {
    this->count = groups.count();
  }

  __device__ Position corner(unsigned work) {
    Position const at = groups.corner(work);
    this->rows = groups.end();
    return moved(at, this->m_rank * Config::kTileM, this->n_rank * Config::kTileN);
  }

  // The grid does not depend on the offsets, so one CUDA graph serves them all.
  static cudaError_t grid_for(Problem const& problem, int, int capacity, dim3& grid) {
    int64_t const most = Groups::most(problem);
    if (most * Base::kClusterSize > INT_MAX) return kDeclined;
    grid = dim3(std::min<int64_t>(most, capacity) * Base::kClusterSize);
    return cudaSuccess;
  }
};

// A block finds the moments once for a run of tiles.
template <class Config>
using SchedulerFor = std::conditional_t<kIsGrouped<Config>, GroupedScheduler<Config>,
                                        TileScheduler<Config, Config::kFusesMoments>>;

// Locating a tile takes several divisions. This keeps the compiler from putting them off.
__device__ inline void locate_now(Position& tile) {
  asm volatile("" : "+r"(tile.outer), "+r"(tile.inner), "+r"(tile.row), "+r"(tile.column));
}

// The assembler would put them off too, but it cannot know that no tile is negative.
__device__ inline void wait_after_locating(Position& tile) {
  locate_now(tile);
  if ((tile.outer | tile.inner | tile.row | tile.column) < 0) __nanosleep(0);
  grid_dependency_wait();
}

}  // namespace tvm_cutlass
