// The columns of each row's largest scores, and their shares of a softmax. A warp takes a row, and
// finds one column in each round, which the lane of that number keeps.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

template <class Config>
struct TopK {
  static constexpr int kWarps = 4, kThreads = kWarps * 32, kBlocksPerSm = 1;
  static constexpr bool kPrefersL1 = true;  // Each round reads the row again.
  enum { kScores, kColumns, kShares };
  using Params = Operands<Config::kOperands>;
  struct Shared {};

  __device__ static void run(Params const& params, Shared&) {
    Operand const &scores = params.all[kScores], &columns = params.all[kColumns];
    int const lane = threadIdx.x % 32, width = scores.size[kColumn], count = columns.size[kColumn];
    Position const row{0, 0, int(blockIdx.x * kWarps + threadIdx.x / 32), 0};
    launch_dependents();
    grid_dependency_wait();
    if (row.row >= scores.size[kRow]) return;

    auto const* values = row_start<typename Config::Score>(scores, row);
    auto const score = [&](int column) {
      return convert<float>(values[column * scores.stride[kColumn]]);
    };
    uint64_t previous = ~uint64_t(0);
    int own = 0;
    for (int round = 0; round < count; ++round) {
      uint64_t best = 0;
      for (int column = lane; column < width; column += 32) {
        uint64_t const key = key_of(score(column), column);
        if (best < key && key < previous) best = key;
      }
      previous = over_warp(best, [](uint64_t a, uint64_t b) { return a < b ? b : a; });
      if (lane == round) own = INT_MAX - int(previous);
    }
    if (lane < count) row_start<typename Config::Column>(columns, row)[lane] = own;

    if constexpr (Config::kOperands > kShares) {
      float const largest = score(__shfl_sync(~0u, own, 0));
      float const share = lane < count ? expf(score(own) - largest) : 0;
      float total = Config::kSharesWithAll ? 0 : share;
      for (int column = lane; Config::kSharesWithAll && column < width; column += 32)
        total += expf(score(column) - largest);
      total = over_warp(total, [](float a, float b) { return a + b; });
      if (lane < count) row_start<float>(params.all[kShares], row)[lane] = share / total;
    }
  }

  static cudaError_t launch(Call const& call) {
    int const blocks = ceil_div(call.operands[kScores].size[kRow], kWarps);
    return Launcher<TopK>::launch(blocks, call.stream, Params(call));
  }

 private:
  // No two keys of a row are equal. NaN has the largest, and the first of equal scores wins.
  __device__ static uint64_t key_of(float score, int column) {
    uint32_t const bits = score == 0 ? 0 : bit_cast<uint32_t>(score);
    uint32_t const rank = score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    return uint64_t(rank) << 32 | uint32_t(INT_MAX - column);
  }

  template <class T, class Merge>
  __device__ static T over_warp(T value, Merge merge) {
#pragma unroll
    for (int apart = 16; apart > 0; apart /= 2)
      value = merge(value, __shfl_xor_sync(~0u, value, apart));
    return value;
  }
};

}  // namespace tvm_cutlass
