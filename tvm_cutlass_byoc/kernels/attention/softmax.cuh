// The online softmax: scores live in registers, one block of keys at a time, in units of log 2.
// A warp takes 16 queries, in the layout of common/accumulator.cuh.
#pragma once

#include "kernels/attention/tile.cuh"
#include "kernels/common/accumulator.cuh"
#include "kernels/common/math.cuh"

namespace tvm_cutlass {

template <int Keys, int Columns>
struct Softmax {
  // A row keeps its maximum until a score passes that by this much, so most blocks rescale nothing.
  // Weights are then at most 2^8, which every type holds.
  static constexpr float kSlack = 8;

  float row_max[2] = {-INFINITY, -INFINITY};
  float row_sum[2] = {};  // Over this lane's columns.
  float decay[2];         // What the last `weigh` asks the sums to be multiplied by.
  float sums[Columns / 2] = {};

  // Turns scores, times a positive `scale`, into weights. It leaves the sums alone, so the product
  // of the block before may still be adding to them.
  __device__ void weigh(float (&scores)[Keys / 2], float scale = 1) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[half * 2], odd = scores[half * 2 + 1];
#pragma unroll
      for (int i = half * 2 + 4; i < Keys / 2; i += 4)
        even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float highest = fmaxf(row_max[half], fmaxf(even, odd) * scale);
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
      if (highest <= row_max[half] + kSlack) highest = row_max[half];
      float const shift = highest == -INFINITY ? 0 : highest;
      decay[half] = quick_exp2(row_max[half] - shift);
      row_max[half] = highest;
      row_sum[half] *= decay[half];
#pragma unroll
      for (int i = half * 2; i < Keys / 2; i += 4) {
        scores[i] = quick_exp2(fmaf(scores[i], scale, -shift));
        scores[i + 1] = quick_exp2(fmaf(scores[i + 1], scale, -shift));
        row_sum[half] += scores[i] + scores[i + 1];
      }
    }
  }

  // Brings the sums to the maximum that `weigh` found.
  __device__ void rescale() {
    if (__all_sync(~0u, decay[0] == 1 && decay[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) sums[i] *= decay[i / 2 % 2];
  }

  // Puts `Width` columns of the warp's outputs in its rows of a tile, from `first_column` on. A
  // query that sees no key gives zeros.
  template <int Width, class T, int Rows, int TileColumns>
  __device__ void write(Tile<T, Rows, TileColumns>& tile, int first_column = 0) const {
    int const row = thread_row(), pair = lane_column();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = row_sum[half] + __shfl_xor_sync(~0u, row_sum[half], 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      float const scale = sum == 0 ? 0 : __fdividef(1, sum);
#pragma unroll
      for (int column = 0; column < Width; column += 8) {
        float const* two = sums + column / 2 + half * 2;
        store_pack(tile.at(row + half * 8, first_column + column + pair),
                   convert<T>(Pack<float, 2>{two[0] * scale, two[1] * scale}));
      }
    }
  }
};

}  // namespace tvm_cutlass
