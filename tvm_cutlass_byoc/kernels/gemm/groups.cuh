// The tiles of a grouped GEMM, whose rows are cut by offsets that only the device knows.
//
// A tile starts at its group's first row, or whole tiles below it, and is cut off at the group's
// last. Its inner coordinate is the group. Any offsets give each row to exactly one group: a group
// ends no earlier than it starts, and the last one takes all the rows that are left.
#pragma once

#include "kernels/gemm/problem.cuh"

namespace tvm_cutlass {

template <class End, int Rows, int Columns>
class GroupedTiles {
 public:
  // The offsets are the previous kernel's results, so its wait must come first.
  __host__ __device__ GroupedTiles(Problem const& problem, Operand const& ends, int swizzle_size)
      : ends_(static_cast<End const*>(ends.data)),
        groups_(problem.inner),
        m_(problem.m),
        n_(problem.n),
        swizzle_size_(swizzle_size),
        end_(end_of(0, 0)) {}

  // No offsets give more tiles than this, since each group adds at most one ragged row of them.
  static int64_t most(Problem const& problem) {
    int64_t const down = problem.m / Rows + int64_t(std::min(problem.inner, problem.m));
    return down * ceil_div(int64_t(problem.n), Columns);
  }

  __host__ __device__ unsigned count() const {
    unsigned tiles = 0;
#pragma unroll 8
    for (int group = 0, start = 0; group < groups_; ++group) {
      int const end = end_of(group, start);
      tiles += raster(end - start).tiles(), start = end;
    }
    return tiles;
  }

  // The walk only goes forwards, so `tile` must not fall from one call to the next.
  __host__ __device__ Position corner(unsigned tile) {
    while (group_ + 1 < groups_ && tile - passed_ >= raster(end_ - start_).tiles()) {
      passed_ += raster(end_ - start_).tiles();
      start_ = end_, end_ = end_of(++group_, start_);
    }
    // A number past the last tile gets a tile of the last group, even if that is empty.
    auto const tiles = raster(max(end_ - start_, 1));
    Position const at = tiles.corner(min(tile - passed_, unsigned(tiles.tiles() - 1)));
    return {0, group_, start_ + at.row, at.column};
  }

  // Where the group of the last `corner` ends.
  __host__ __device__ int end() const { return end_; }

 private:
  __host__ __device__ int end_of(int group, int start) const {
    return group + 1 == groups_ ? m_ : min(max(ends_[group], End(start)), End(m_));
  }

  __host__ __device__ Raster<Rows, Columns> raster(int rows) const {
    // A band of one or two leftover rows of tiles would read all of B again.
    int const down = ceil_div(unsigned(rows), Rows);
    return {rows, n_, max(ceil_div(down, max(down / swizzle_size_, 1)), 1)};
  }

  End const* ends_;
  int groups_, m_, n_, swizzle_size_;
  int group_ = 0, start_ = 0, end_;
  unsigned passed_ = 0;  // The tiles of earlier groups.
};

}  // namespace tvm_cutlass
