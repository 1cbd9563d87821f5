// Attention's two products on mma.sync.
#pragma once

#include "kernels/attention/attention.cuh"
#include "kernels/common/mma_sync.cuh"

namespace tvm_cutlass {

template <class Config>
struct AmpereProducts {
  using T = typename Config::Element;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kOutputColumns = ceil_div(Config::kValueHead, 16) * 16;

  template <class Queries, class Keys>
  __device__ static void multiply_qk(float (&scores)[kKeys / 2], Queries& queries, Keys& keys) {
    int const warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int depth = 0; depth < Config::kHead; depth += 16) {
      auto const q = load_matrices(queries.at(warp * 16 + lane % 16, depth + lane / 16 * 8));
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        auto const k =
            load_matrices(keys.at(key + lane / 16 * 8 + lane % 8, depth + lane / 8 % 2 * 8));
        mma_sync<T>(scores + key / 2, q.data(), k.data());
        mma_sync<T>(scores + key / 2 + 4, q.data(), k.data() + 2);
      }
    }
  }

  template <class Values>
  __device__ static void multiply_pv(float (&output)[kOutputColumns / 2],
                                     float const (&weights)[kKeys / 2], Values& values) {
    int const lane = threadIdx.x % 32;
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t p[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) p[i] = pack_pair<T>(weights + key / 2 + 2 * i);
#pragma unroll
      for (int column = 0; column < kOutputColumns; column += 16) {
        auto const v = load_matrices<cutlass::layout::ColumnMajor>(
            values.at(key + lane % 16, column + lane / 16 * 8));
        mma_sync<T>(output + column / 2, p, v.data());
        mma_sync<T>(output + column / 2 + 4, p, v.data() + 2);
      }
    }
  }
};

template <class Config>
using AmpereAttention = Attention<Config, AmpereProducts<Config>>;

}  // namespace tvm_cutlass
