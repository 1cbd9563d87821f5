// Which keys a block of queries sees, and what is added to its scores, in units of log 2.
// workloads/mask.py gives the meaning of each part. A distance is a key's position less a query's.
#pragma once

#include <cfloat>

#include "kernels/attention/block.cuh"
#include "kernels/attention/lookups.cuh"

namespace tvm_cutlass {

enum class BiasKind { kNone, kPerKey, kFull };
enum class Causal { kNone, kTopLeft, kBottomRight };
constexpr int kUnbounded = 1 << 29;  // A side of a window that has no end.

template <class Config>
struct MaskedBlock : QueryBlock<Config> {
  using Base = QueryBlock<Config>;
  using Bias = typename Config::Bias;
  using Base::params, Base::first, Base::queries, Base::keys;
  static constexpr int kBefore = Config::kBefore, kAfter = Config::kAfter;
  static constexpr bool kIsCausal = Config::kCausal != Causal::kNone;
  static constexpr bool kHasWindow = kBefore != kUnbounded || kAfter != kUnbounded;
  static constexpr bool kHasOutside = Config::kOutside >= 0;
  static constexpr bool kHasLookups = !std::is_same_v<typename Config::Lookups, List<>>;
  // The later a block of queries lies, the more keys it sees.
  static constexpr bool kIsTriangular = kBefore == kUnbounded && (kIsCausal || kAfter == 0);

  int diagonal;    // If it is causal, query i sees keys up to i + diagonal.
  int begin, end;  // No key outside these counts.
  // Some query's own key is masked, so its row may hold nothing larger than the outside bias.
  bool has_masked_query = false;

  // A whole warp builds it, after the grid's dependency wait.
  __device__ explicit MaskedBlock(Base const& block) : Base(block) {
    if constexpr (kHasOutside || Config::kHidesQueries) {
#pragma unroll
      for (int row = threadIdx.x % 32; row < Config::kQueries; row += 32)
        has_masked_query |= first + row < queries && is_masked(first + row);
      has_masked_query = __any_sync(~0u, has_masked_query);
    }
    diagonal = Config::kCausal == Causal::kBottomRight ? abs(keys - queries) : 0;
    begin = kBefore == kUnbounded ? 0 : max(first - before(), 0);
    end = kIsCausal || kHasWindow ? min(keys, first + Config::kQueries + after()) : keys;
  }

  // What is added to all of a key's scores: -inf if there is no such key.
  __device__ static float key_bias(Base const& block, int key) {
    if (key >= block.keys) return -INFINITY;
    return Config::kBiasKind == BiasKind::kPerKey ? load_bias(block, 0, key) : 0.0f;
  }

  __device__ float key_bias(int key) const { return key_bias(*this, key); }

  // Whether keys whose own bias is -inf can be skipped.
  __device__ bool skips_hidden_keys() const { return !reads_outside(); }

  // Whether none of these `rows` queries sees any of a block of keys.
  __device__ bool is_out_of_sight(int query, int rows, int key) const {
    return ((kIsCausal || kHasWindow) && key >= query + rows + after()) ||
           (kHasWindow && key + Config::kKeys <= query - before());
  }

  // Whether the mask, apart from each key's own bias, only hides the keys that are out of sight.
  __device__ bool only_hides() const {
    return Config::kBiasKind != BiasKind::kFull && !kHasLookups && !has_masked_query;
  }

  // Whether all of these `rows` queries see all of a block of keys.
  __device__ bool is_in_full_sight(int query, int rows, int key) const {
    return !((kIsCausal || kHasWindow) && key + Config::kKeys - 1 > query + after()) &&
           !(kHasWindow && key < query + rows - 1 - before());
  }

  // The quick form of `apply`, where `only_hides` and no key has a bias. It scales nothing.
  __device__ void hide_out_of_sight(float (&scores)[Config::kKeys / 2], int first_key) const {
    int const distance = first_key + lane_column() - first - thread_row();
    int const least = -kBefore - distance, most = after() - distance;
#pragma unroll
    for (int i = 0; i < Config::kKeys / 2; ++i) {
      int const further = i / 4 * 8 + i % 2 - i / 2 % 2 * 8;
      if (further > most || (kBefore != kUnbounded && further < least)) scores[i] = -INFINITY;
    }
  }

  // Scales this lane's scores, of the keys from `first_key` on, and adds every part of the mask.
  template <class Lookups = DirectLookups<Config>>
  __device__ void apply(float (&scores)[Config::kKeys / 2], int first_key, float const* key_biases,
                        Lookups const& lookups = {}) const {
    if (kHasOutside && reads_outside()) {
      Operand const& operand = params.operands.all[kHasOutside ? Config::kOutside : kBias];
      Bias const* const row = bias_row(*this, operand, 0);
      // A packed sequence's last block may be moved back, over keys that were already counted.
      int const fresh = ceil_div(first_key, Config::kKeys) * Config::kKeys;
      add_biases(scores, first_key, key_biases, [&](int key) {
        float const bias = in_log2(row[min(max(key, 0), keys - 1) * operand.stride[kColumn]]);
        return fresh <= key && key < keys ? bias : -INFINITY;
      });
    } else {
      add_biases(scores, first_key, key_biases, [](int) { return -INFINITY; });
    }
    lookups.add(scores, *this, first_key);
  }

 private:
  // Half of MASKED in workloads/mask.py, so that a key above it far outweighs one below that.
  static constexpr float kMasked = -4992 * kLog2E;

  __device__ bool is_masked(int query) const { return key_bias(query) <= kMasked; }
  __device__ bool reads_outside() const { return kHasOutside && has_masked_query; }
  __device__ int before() const { return reads_outside() ? kUnbounded : kBefore; }
  __device__ int after() const {
    return min(kIsCausal ? diagonal : kUnbounded, reads_outside() ? kUnbounded : kAfter);
  }

  template <class Outside>
  __device__ void add_biases(float (&scores)[Config::kKeys / 2], int first_key,
                             float const* key_biases, Outside outside_bias) const {
    int const top = first + thread_row(), pair = lane_column();
    bool is_hidden[2] = {};
    if (Config::kHidesQueries && has_masked_query) {
      for (int half : {0, 1}) is_hidden[half] = is_masked(min(top + half * 8, queries - 1));
    }
#pragma unroll
    for (int i = 0; i < Config::kKeys / 2; ++i) {
      int const column = i / 4 * 8 + pair, key = first_key + column + i % 2;
      int const half = i / 2 % 2, query = top + half * 8;
      float const inside = load_pack<2>(key_biases + column)[i % 2], outside = outside_bias(key);
      bool const is_outside = is_hidden[half] || (kBefore != kUnbounded && key < query - kBefore) ||
                              (kAfter != kUnbounded && key > query + kAfter);
      scores[i] = fmaf(scores[i], params.scale, is_outside ? outside : inside);
      if constexpr (Config::kBiasKind == BiasKind::kFull)
        scores[i] += load_bias(*this, min(query, queries - 1), min(key, keys - 1));
      if (kIsCausal && key > query + diagonal) scores[i] = -INFINITY;
    }
  }

  __device__ static Bias const* bias_row(Base const& block, Operand const& operand, int query) {
    return row_start<Bias>(operand, {block.batch, block.head, query, 0});
  }

  __device__ static float load_bias(Base const& block, int query, int key) {
    Operand const& operand = block.params.operands.all[kBias];
    return in_log2(bias_row(block, operand, query)[key * operand.stride[kColumn]]);
  }

  // A finite bias stays finite, so that a row which is masked throughout keeps its meaning.
  __device__ static float in_log2(Bias stored) {
    float const bias = float(stored), finite = larger(bias * float(kLog2E), -FLT_MAX);
    return bias == -INFINITY ? bias : finite;
  }
};

}  // namespace tvm_cutlass
