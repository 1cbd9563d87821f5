// Attention with an online softmax: scores live in registers, one block of keys at a time.
//
// A warp takes 16 queries. Of every 8 columns of the scores and of the output, a lane holds two in
// each of two rows. `Products` supplies Q K^T and P V for one kind of hardware.
#pragma once

#include <cfloat>

#include "kernels/attention/tile.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

enum class BiasKind { kNone, kPerKey, kFull };
enum class Causal { kNone, kTopLeft, kBottomRight };

template <class Config, class Products>
struct Attention {
  using T = typename Config::Element;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;
  static constexpr int kHead = Config::kHead, kValueHead = Config::kValueHead;
  static constexpr int kThreads = kQueries * 2, kBlocksPerSm = Config::kBlocksPerSm;
  static constexpr int kQuery = 0, kKey = 1, kValue = 2, kBias = 3, kOutput = Config::kOperands - 1;
  static_assert(kKeys <= kThreads);

  using Scores = float[kKeys / 2];
  using Sums = float[Products::kOutputColumns / 2];

  struct Shared {
    Tile<T, kQueries, std::max(kHead, kValueHead)> queries;  // And at last the output.
    Tile<T, kKeys, kHead> keys[2];
    Tile<T, kKeys, kValueHead> values[2];
    float key_bias[2][kKeys];
  };

  struct Params {
    Operands<Config::kOperands> operands;
    unsigned query_blocks, heads, heads_per_key_head;
    float scale;  // Scores are kept in units of log 2.
    bool is_vectorized;
    int const* packing;
  };

  // A finite bias stays finite, so that a row which is masked throughout keeps its meaning.
  __device__ static float load_bias(Operand const& operand, Position at) {
    auto const* row = row_start<typename Config::Bias>(operand, at);
    float const bias = float(row[at.column * operand.stride[kColumn]]);
    return bias == -INFINITY ? bias : larger(bias * float(kLog2E), -FLT_MAX);
  }

  struct Softmax {
    float top[2] = {-INFINITY, -INFINITY};
    float total[2] = {};  // Over this lane's columns.

    // Turns scores into weights, and rescales the earlier sums to the new maximum.
    __device__ void update(Scores& scores, Sums& sums) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float highest = top[half];
#pragma unroll
        for (int i = half * 2; i < kKeys / 2; i += 4)
          highest = fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
        highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
        highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
        float const shift = highest == -INFINITY ? 0 : highest;
        float const decay = quick_exp2(top[half] - shift);
        top[half] = highest;
        total[half] *= decay;
#pragma unroll
        for (int i = half * 2; i < kKeys / 2; i += 4) {
          scores[i] = quick_exp2(scores[i] - shift);
          scores[i + 1] = quick_exp2(scores[i + 1] - shift);
          total[half] += scores[i] + scores[i + 1];
        }
#pragma unroll
        for (int i = half * 2; i < Products::kOutputColumns / 2; i += 4)
          sums[i] *= decay, sums[i + 1] *= decay;
      }
    }

    // A query that sees no key gives zeros.
    __device__ float normalizer(int half) const {
      float sum = total[half] + __shfl_xor_sync(~0u, total[half], 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      return sum == 0 ? 0 : 1 / sum;
    }
  };

  __device__ static void run(Params const& params, Shared& shared) {
    Operand const* operands = params.operands.all;
    int const first_query = blockIdx.x % params.query_blocks * kQueries;
    int const head = blockIdx.x / params.query_blocks % params.heads;
    int const batch = blockIdx.x / params.query_blocks / params.heads;
    int queries = operands[kQuery].size[kRow], keys = operands[kKey].size[kRow];
    Position sequence{batch, head, 0, 0};
    if (params.packing) {
      sequence = {0, head, params.packing[1 + batch], 0};
      queries = keys = params.packing[2 + batch] - sequence.row;
    }
    auto const start = [&](int operand, int row) {
      int const own_head =
          operand == kKey || operand == kValue ? head / params.heads_per_key_head : head;
      return row_start<T>(operands[operand], {sequence.outer, own_head, sequence.row + row, 0});
    };
    T const *const query_rows = start(kQuery, first_query), *const key_rows = start(kKey, 0),
                   *const value_rows = start(kValue, 0);
    int const diagonal = Config::kCausal == Causal::kBottomRight ? keys - queries : 0;
    int const end =
        Config::kCausal == Causal::kNone ? keys : min(keys, first_query + kQueries + diagonal);
    int const row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;

    // Starts loading a block of keys. Returns the bias of this thread's key, or -inf if it has
    // none.
    auto const request = [&](int first, int stage) {
      int64_t const key_stride = operands[kKey].stride[kRow],
                    value_stride = operands[kValue].stride[kRow];
      shared.keys[stage].template load<kHead, kThreads>(key_rows + first * key_stride, key_stride,
                                                        keys - first, params.is_vectorized);
      shared.values[stage].template load<kValueHead, kThreads>(
          value_rows + first * value_stride, value_stride, keys - first, params.is_vectorized);
      int const key = first + threadIdx.x;
      if (threadIdx.x >= kKeys || key >= keys) return -INFINITY;
      return Config::kBiasKind == BiasKind::kPerKey
                 ? load_bias(operands[kBias], {batch, head, 0, key})
                 : 0.0f;
    };

    wait_for_previous_kernel();
    if (first_query >= queries) return;
    shared.queries.template load<kHead, kThreads>(query_rows, operands[kQuery].stride[kRow],
                                                  queries - first_query, params.is_vectorized);
    float own_bias = end > 0 ? request(0, 0) : 0;

    Softmax softmax;
    Sums sums = {};
    for (int first = 0, stage = 0; first < end; first += kKeys, stage ^= 1) {
      if (threadIdx.x < kKeys) shared.key_bias[stage][threadIdx.x] = own_bias;
      cutlass::arch::cp_async_wait<0>();
      Products::publish_tiles();
      bool const is_visible = __syncthreads_or(own_bias != -INFINITY);
      if (first + kKeys < end) own_bias = request(first + kKeys, stage ^ 1);
      if (!is_visible) continue;

      Scores scores;
      Products::score(scores, shared.queries, shared.keys[stage]);
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        int const column = i / 4 * 8 + pair, key = first + column + i % 2;
        int const query = first_query + row + i / 2 % 2 * 8;
        scores[i] =
            fmaf(scores[i], params.scale, load_pack<2>(shared.key_bias[stage] + column)[i % 2]);
        if constexpr (Config::kBiasKind == BiasKind::kFull)
          scores[i] += load_bias(operands[kBias],
                                 {batch, head, min(query, queries - 1), min(key, keys - 1)});
        if (Config::kCausal != Causal::kNone && key > query + diagonal) scores[i] = -INFINITY;
      }
      softmax.update(scores, sums);
      Products::blend(sums, scores, shared.values[stage]);
    }

    cutlass::arch::cp_async_wait<0>();
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float const scale = softmax.normalizer(half);
#pragma unroll
      for (int column = 0; column < kValueHead; column += 8) {
        float const* two = sums + column / 2 + half * 2;
        store_pack(shared.queries.at(row + half * 8, column + pair),
                   convert<T>(Pack<float, 2>{two[0] * scale, two[1] * scale}));
      }
    }
    __syncthreads();
    shared.queries.template store<kValueHead, kThreads>(
        start(kOutput, first_query), operands[kOutput].stride[kRow], queries - first_query,
        params.is_vectorized);
  }

  static cudaError_t launch(Call const& call) {
    int64_t const* size = call.operands[kQuery].size;
    int64_t const key_heads = call.operands[kKey].size[kInner];
    int64_t const query_blocks = ceil_div(size[kRow], kQueries);
    int64_t const blocks = size[kOuter] * size[kInner] * query_blocks;
    if (blocks > INT_MAX || key_heads == 0 || size[kInner] % key_heads) return kDeclined;
    bool is_vectorized = kHead * sizeof(T) % 16 == 0 && kValueHead * sizeof(T) % 16 == 0;
    for (int operand : {kQuery, kKey, kValue, kOutput})
      is_vectorized &= is_aligned(call.operands[operand], kColumn, sizeof(T), 16);
    Params const params{Operands<Config::kOperands>(call),
                        unsigned(query_blocks),
                        unsigned(size[kInner]),
                        unsigned(size[kInner] / key_heads),
                        float(call.scalar * kLog2E),
                        is_vectorized,
                        call.packing};
    return Launcher<Attention>::launch(blocks, call.stream, params);
  }
};

}  // namespace tvm_cutlass
