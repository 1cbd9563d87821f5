// Attention for any GPU and any alignment: a block of queries for each thread block, fed by
// cp.async. `Products` supplies Q K^T and P V for one kind of hardware.
#pragma once

#include "kernels/attention/mask.cuh"
#include "kernels/attention/softmax.cuh"

namespace tvm_cutlass {

template <class Config, class Products>
struct Attention {
  using T = typename Config::Element;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;
  static constexpr int kHead = Config::kHead, kValueHead = Config::kValueHead;
  static constexpr int kThreads = kQueries * 2, kBlocksPerSm = Config::kBlocksPerSm;
  static_assert(kKeys <= kThreads);

  struct Shared {
    Tile<T, kQueries, std::max(kHead, kValueHead)> queries;  // And at last the output.
    Tile<T, kKeys, kHead> keys[2];
    Tile<T, kKeys, kValueHead> values[2];
    float key_bias[2][kKeys];
  };

  struct Params : AttentionParams<Config> {
    bool is_vectorized;
  };

  __device__ static void run(Params const& params, Shared& shared) {
    launch_dependents();
    auto const stride = [&](int operand) { return params.operands.all[operand].stride[kRow]; };
    QueryBlock<Config> const place(params, blockIdx.x / params.query_blocks,
                                   blockIdx.x % params.query_blocks);
    int const rows = place.queries - place.first;
    grid_dependency_wait();
    if (rows <= 0) return;
    MaskedBlock<Config> const block(place);
    T const *const query_rows = block.start(kQuery, block.first),
                   *const key_rows = block.start(kKey, 0),
                   *const value_rows = block.start(kValue, 0);

    // Starts loading a block of keys. Returns the bias of this thread's key.
    auto const request = [&](int first, int stage) {
      shared.keys[stage].template load<kHead, kThreads>(
          key_rows + first * stride(kKey), stride(kKey), block.keys - first, params.is_vectorized);
      shared.values[stage].template load<kValueHead, kThreads>(value_rows + first * stride(kValue),
                                                               stride(kValue), block.keys - first,
                                                               params.is_vectorized);
      return threadIdx.x < kKeys ? block.key_bias(first + threadIdx.x) : -INFINITY;
    };

    shared.queries.template load<kHead, kThreads>(query_rows, stride(kQuery), rows,
                                                  params.is_vectorized);
    float own_bias = block.begin < block.end ? request(block.begin, 0) : 0;

    Softmax<kKeys, Products::kOutputColumns> softmax;
    for (int first = block.begin, stage = 0; first < block.end; first += kKeys, stage ^= 1) {
      if (threadIdx.x < kKeys) shared.key_bias[stage][threadIdx.x] = own_bias;
      cutlass::arch::cp_async_wait<0>();
      bool const is_visible = __syncthreads_or(own_bias != -INFINITY) || !block.skips_hidden_keys();
      if (first + kKeys < block.end) own_bias = request(first + kKeys, stage ^ 1);
      if (!is_visible) continue;

      float scores[kKeys / 2];
      Products::multiply_qk(scores, shared.queries, shared.keys[stage]);
      block.apply(scores, first, shared.key_bias[stage]);
      softmax.weigh(scores);
      softmax.rescale();
      Products::multiply_pv(softmax.sums, scores, shared.values[stage]);
    }

    cutlass::arch::cp_async_wait<0>();
    __syncthreads();
    softmax.template write<kValueHead>(shared.queries);
    auto const output = block.output();
    if (params.is_vectorized) {
      shared.queries.template store_own_rows<kValueHead>(output, rows, [] {});
    } else {
      shared.queries.template store_own_elements<kValueHead>(output, rows);
    }
  }

  static cudaError_t launch(Call const& call) {
    bool is_vectorized = kHead * sizeof(T) % 16 == 0 && kValueHead * sizeof(T) % 16 == 0;
    for (int operand : {kQuery, kKey, kValue})
      is_vectorized &= is_aligned(call.operands[operand], kColumn, sizeof(T), 16);
    AttentionParams<Config> const attention(call);
    Params const params{attention, is_vectorized && attention.is_output_aligned()};
    if (!params.is_legal()) return kDeclined;
    return Launcher<Attention>::launch(params.count, call.stream, params);
  }
};

}  // namespace tvm_cutlass
