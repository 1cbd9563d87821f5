// Halves the tiles of a GEMM's last wave, where they would leave most blocks idle.
//
// The host picks a tile whose waves are full, but only the device knows how many tokens are packed.
// A half is summed in the order of its whole tile, so no bit of a result changes.
#pragma once

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/scheduler.cuh"

namespace tvm_cutlass {

// The scheduler's `rows` end with the last tile that it located.
template <class Config>
struct HalvingScheduler : SchedulerFor<Config> {
  using Base = SchedulerFor<Config>;
  static constexpr int kHalf = Config::kTileM / 2;
  static_assert(Config::kSplitK == 1 && kHalf % kAtomRows == 0);

  unsigned whole_tiles, count;
  int height = Config::kTileM;

  __device__ HalvingScheduler(Problem const& problem, Operand const* operands, int swizzle_size,
                              int depth)
      : Base(problem, operands, swizzle_size, depth) {
    unsigned const last_wave = Base::count % this->stride;
    unsigned const halved = 2 * last_wave <= this->stride ? last_wave : 0;
    whole_tiles = Base::count - halved, count = Base::count + halved;
  }

  __device__ Position corner(unsigned work) {
    bool const is_half = work >= whole_tiles;
    // The block that would have had the whole tile knows where it lies.
    Base owner = *this;
    if (is_half) owner.first = (work - whole_tiles) / 2;
    Position at = owner.corner(is_half ? whole_tiles + owner.first : work);
    if (is_half) {
      at.row += (work - whole_tiles) % 2 * kHalf;
      height = kHalf, this->rows = min(this->rows, at.row + kHalf);
    }
    return at;
  }

  // A half may lie in the first column, whose tile must store the moments.
  __device__ bool shares_rows(Problem const& problem, int top, Position next) const {
    return height > kHalf && Base::shares_rows(problem, top, next);
  }
};

}  // namespace tvm_cutlass
