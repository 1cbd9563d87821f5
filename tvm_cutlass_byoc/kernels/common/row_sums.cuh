// The sum of a row's values and the sum of their squares, as far as one lane holds them.
#pragma once

#include "kernels/common/numeric.cuh"

namespace tvm_cutlass {

struct RowSums {
  float sum = 0, squares = 0;

  template <class T, int N>
  __device__ void add(Pack<T, N> const& values) {
    float part = float(values[0]), part_squares = part * part;
#pragma unroll
    for (int i = 1; i < N; ++i) {
      float const value = float(values[i]);
      part += value, part_squares = fmaf(value, value, part_squares);
    }
    sum += part, squares += part_squares;
  }

  // Adds up the `Lanes` neighbours that share the row. A sum that is not wanted then costs nothing.
  template <int Lanes, bool WantsSum = false>
  __device__ void reduce() {
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) {
      if constexpr (WantsSum) sum += __shfl_xor_sync(~0u, sum, distance);
      squares += __shfl_xor_sync(~0u, squares, distance);
    }
  }
};

}  // namespace tvm_cutlass
