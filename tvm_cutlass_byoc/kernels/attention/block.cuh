// Attention's parameters, and where one block of queries finds its operands.
#pragma once

#include "kernels/attention/tile.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

enum AttentionOperand { kQuery, kKey, kValue, kBias };

template <class Config>
struct AttentionParams {
  Operands<Config::kOperands> operands;
  unsigned query_blocks, heads, heads_per_key_head;
  int64_t count;  // The blocks of queries, in all heads and sequences.
  float scale;
  int const* packing;

  explicit AttentionParams(Call const& call)
      : operands(call),
        query_blocks(ceil_div(call.operands[kQuery].size[kRow], Config::kQueries) + sequences()),
        heads(call.operands[kQuery].size[kInner]),
        heads_per_key_head(heads / std::max<int64_t>(call.operands[kKey].size[kInner], 1)),
        count(call.operands[kQuery].size[kOuter] * heads * query_blocks),
        scale(call.scalar * kLog2E),
        packing(call.packing) {
    // Packed sequences are one run of rows, even where each has one row and so no stride for it.
    for (int number : {int(kQuery), int(kKey), int(kValue), Config::kOperands - 1}) {
      Operand& operand = operands.all[number];
      if (packing && operand.size[kRow] == 1) operand.stride[kRow] = operand.stride[kOuter];
    }
  }

  // The sequences of a variable-length call. Each may leave one more block partly empty.
  __host__ __device__ int sequences() const {
    if constexpr (Config::kStarts < 0)
      return 0;
    else
      return operands.all[Config::kStarts].size[kColumn] - 1;
  }

  // Whether as many results as 16 bytes of a tile hold can be stored at once.
  bool is_output_aligned() const {
    constexpr int kBytes = sizeof(typename Config::Result);
    return is_aligned(operands.all[Config::kOperands - 1], kColumn, kBytes,
                      16 / sizeof(typename Config::Element) * kBytes);
  }

  bool is_legal() const {
    return sequences() >= 0 && count <= INT_MAX &&
           heads_per_key_head * operands.all[kKey].size[kInner] == heads;
  }
};

// One block of queries, of one head of one sequence.
struct alignas(16) BlockPlace {
  int batch, head, first, queries, keys;
  int outer, first_row;  // Where its sequence lies.
  int first_key_row;     // The keys of a variable-length call have starts of their own.

  __device__ bool has_queries() const { return first < queries; }
};

template <class Config>
struct QueryBlock : BlockPlace {
  AttentionParams<Config> const& params;

  __device__ QueryBlock(AttentionParams<Config> const& params, BlockPlace const& place)
      : BlockPlace(place), params(params) {}

  __device__ QueryBlock(AttentionParams<Config> const& params, unsigned sequence_and_head,
                        int query_block)
      : BlockPlace{}, params(params) {
    outer = batch = sequence_and_head / params.heads, head = sequence_and_head % params.heads;
    first = query_block * Config::kQueries;
    queries = params.operands.all[kQuery].size[kRow], keys = params.operands.all[kKey].size[kRow];
    if constexpr (Config::kStarts >= 0) {
      find_sequence(query_block);
    } else if (params.packing) {
      outer = 0, first_row = params.packing[1 + batch];
      queries = keys = params.packing[2 + batch] - first_row;
    }
  }

  __device__ Position position(int operand, int row) const {
    bool const is_shared = operand == kKey || operand == kValue;
    row += is_shared && Config::kStarts >= 0 ? first_key_row : first_row;
    return {outer, int(is_shared ? head / params.heads_per_key_head : head), row, 0};
  }

  template <class T = typename Config::Element>
  __device__ T* start(int operand, int row) const {
    return row_start<T>(params.operands.all[operand], position(operand, row));
  }

  __device__ auto output() const {
    using Result = typename Config::Result;
    constexpr int kOutput = Config::kOperands - 1;
    Operand const* operands = params.operands.all;
    return Destination<Result, typename Config::Epilogue>(start<Result>(kOutput, first),
                                                          operands[kOutput].stride[kRow], operands);
  }

 private:
  // Sequence s owns the blocks from start(s) / kQueries + s on, which are enough for any length.
  // So the grid's size needs no length, and the host reads nothing back.
  __device__ void find_sequence(int query_block) {
    grid_dependency_wait();
    auto const start = [&](int operand, int sequence) {
      Operand const& starts = params.operands.all[Config::kStarts + operand];
      int const row = static_cast<int const*>(
          starts.data)[min(sequence, params.sequences()) * starts.stride[kColumn]];
      return min(max(row, 0), int(params.operands.all[operand].size[kRow]));
    };
    auto const first_block = [&](int sequence) {
      return start(kQuery, sequence) / Config::kQueries + sequence;
    };
    int low = 0;
    for (int high = params.sequences(); high - low > 1;) {
      int const middle = (low + high) / 2;
      (first_block(middle) <= query_block ? low : high) = middle;
    }
    first = max(query_block - first_block(low), 0) * Config::kQueries;
    first_row = start(kQuery, low), queries = start(kQuery, low + 1) - first_row;
    first_key_row = start(kKey, low), keys = start(kKey, low + 1) - first_key_row;
  }
};

// A resident thread block's walk over blocks of queries. Its share is rotated in each round, so
// that none always gets the short end of a sequence. Under a triangular mask, a late block and an
// early one go together, since every such pair is the same work.
template <class Config, bool IsTriangular>
struct Schedule {
  AttentionParams<Config> const& params;
  bool is_paired, is_second = false;
  unsigned shares, count, work = blockIdx.x;  // A share is a block, or a pair, of one head.

  __device__ explicit Schedule(AttentionParams<Config> const& params)
      : params(params),
        is_paired(IsTriangular && params.count > gridDim.x),
        shares(is_paired ? ceil_div(params.query_blocks, 2) : params.query_blocks),
        count(is_paired ? unsigned(params.count) / params.query_blocks * shares : params.count) {}

  __device__ bool has_block() const { return work < count; }

  __device__ QueryBlock<Config> block() const {
    unsigned head = work / shares;  // Heads count through all sequences.
    if constexpr (Config::kIsPacked) head = longest_first(head);
    return {params, head, int(is_paired && !is_second ? late() : early())};
  }

  __device__ void advance() {
    is_second = is_paired && !is_second && late() != early();
    if (!is_second) work += gridDim.x;
  }

 private:
  // This order of packed sequences makes each round about equal work for every block.
  __device__ unsigned longest_first(unsigned sequence_and_head) const {
    if (!params.packing) return sequence_and_head;
    int const* order = params.packing + 2 + params.operands.all[kQuery].size[kOuter];
    return order[sequence_and_head / params.heads] * params.heads +
           sequence_and_head % params.heads;
  }

  __device__ unsigned early() const { return (work + work / shares * shares / gridDim.x) % shares; }
  __device__ unsigned late() const { return params.query_blocks - 1 - early(); }
};

}  // namespace tvm_cutlass
