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

  template <class T>
  __device__ void add_16_bytes(T const* values) {
    add(load_pack<16 / sizeof(T)>(values));
  }

  // In fp16, two at a time, which still keeps far more bits than fp8 has. Read as bytes, they would
  // be taken apart and put together again.
  __device__ void add_16_bytes(float_e4m3_t const* values) {
    constexpr float kHeadroom = 32;  // Eight squares of 448 then fit.
    auto const words = load_pack<4>(reinterpret_cast<uint32_t const*>(values));
    __half2 part = {}, part_squares = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      __half2 const wide = __nv_cvt_fp8x2_to_halfraw2(words[i / 2] >> i % 2 * 16, __NV_E4M3);
      part = i == 0 ? wide : part + wide;
      part_squares = __hfma2(wide * __float2half2_rn(1 / kHeadroom), wide, part_squares);
    }
    sum += float(part.x) + float(part.y);
    squares += (float(part_squares.x) + float(part_squares.y)) * kHeadroom;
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
