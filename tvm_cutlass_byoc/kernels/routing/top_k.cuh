// The columns of each row's largest scores, and their shares of a softmax. A warp takes a row, and
// finds one column in each round, which the lane of that number keeps.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

template <class Config>
struct TopK {
  static constexpr int kWarps = 4, kThreads = kWarps * 32, kBlocksPerSm = 1;
  static constexpr int kHeld = 4;  // The scores that a lane keeps. Each round reads the rest again.
  static constexpr bool kPrefersL1 = true;
  enum { kScores, kColumns, kShares };
  using Params = Operands<Config::kOperands>;
  using Score = typename Config::Score;
  using Key = typename Config::Key;  // A score's rank, above its column.
  struct Shared {};

  __device__ static void run(Params const& params, Shared&) {
    int const row = blockIdx.x * kWarps + threadIdx.x / 32;
    launch_dependents();
    grid_dependency_wait();
    if (row < params.all[kScores].size[kRow]) store(params.all, row, choose(params.all, row));
  }

  // This lane's column. A whole warp calls this.
  __device__ static int choose(Operand const* operands, int row) {
    int const lane = threadIdx.x % 32, width = operands[kScores].size[kColumn];
    auto const key = [&](int column) -> Key {
      // The load has no branch around it, so that a lane's loads are in flight together.
      Key const found = key_of(stored(operands, row, min(column, width - 1)), column);
      return column < width ? found : 0;
    };
    Key held[kHeld], previous = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = key(i * 32 + lane);
    int own = 0;
    for (int round = 0; round < int(operands[kColumns].size[kColumn]); ++round) {
      // The difference wraps around, so the next key below the previous one has the largest.
      Key step = 0;
#pragma unroll
      for (Key each : held) step = max(step, each - previous);
      for (int column = kHeld * 32 + lane; column < width; column += 32)
        step = max(step, key(column) - previous);
      previous += largest_in_warp(step);
      if (lane == round) own = ~previous & kColumnBits;
    }
    return own;
  }

  __device__ static void store(Operand const* operands, int row, int own) {
    int const lane = threadIdx.x % 32, width = operands[kScores].size[kColumn];
    bool const has_column = lane < operands[kColumns].size[kColumn];
    Position const at{0, 0, row, 0};
    if (has_column) row_start<typename Config::Column>(operands[kColumns], at)[lane] = own;
    if constexpr (Config::kHasShares) {
      float const largest = score(operands, row, __shfl_sync(~0u, own, 0));
      float const share = has_column ? expf(score(operands, row, own) - largest) : 0;
      float total = Config::kSharesWithAll ? 0 : share;
      for (int column = lane; Config::kSharesWithAll && column < width; column += 32)
        total += expf(score(operands, row, column) - largest);
#pragma unroll
      for (int apart = 16; apart > 0; apart /= 2) total += __shfl_xor_sync(~0u, total, apart);
      if (has_column) row_start<float>(operands[kShares], at)[lane] = share / total;
    }
  }

  static cudaError_t launch(Call const& call) {
    int const blocks = ceil_div(call.operands[kScores].size[kRow], kWarps);
    return Launcher<TopK>::launch(blocks, call.stream, Params(call));
  }

 private:
  static constexpr bool kIsNarrow = sizeof(Key) == 4;
  static constexpr Key kColumnBits = kIsNarrow ? 0xffff : 0xffffffff;

  // No two keys of a row are equal. NaN has the largest, and the first of equal scores wins.
  __device__ static Key key_of(Score score, int column) {
    float const value = convert<float>(score);
    uint32_t bits = bit_cast<uint32_t>(value);
    if constexpr (kIsNarrow) bits = uint32_t(bit_cast<uint16_t>(score)) << 16;
    if (value == 0) bits = 0;
    uint32_t const rank = value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    return (Key(rank) << (kIsNarrow ? 0 : 32) | kColumnBits) - column;
  }

  __device__ static Key largest_in_warp(Key key) {
    if constexpr (kIsNarrow) {
      return __reduce_max_sync(~0u, key);
    } else {
      uint32_t const high = __reduce_max_sync(~0u, uint32_t(key >> 32));
      return Key(high) << 32 | __reduce_max_sync(~0u, key >> 32 == high ? uint32_t(key) : 0);
    }
  }

  __device__ static Score stored(Operand const* operands, int row, int column) {
    auto const* values = row_start<Score>(operands[kScores], {0, 0, row, 0});
    return values[column * operands[kScores].stride[kColumn]];
  }

  __device__ static float score(Operand const* operands, int row, int column) {
    return convert<float>(stored(operands, row, column));
  }
};

}  // namespace tvm_cutlass
