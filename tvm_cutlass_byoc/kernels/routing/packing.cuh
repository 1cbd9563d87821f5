// Finds the packed row of each token that a mask keeps. workloads/packing.py defines the outputs.
//
// A warp takes a sequence. Every block measures all of them, so no block waits for another.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

template <class Config>
struct TokenPacking {
  using Bias = typename Config::Bias;
  using Params = Operands<Config::kOperands>;
  static constexpr int kWarps = 32, kThreads = kWarps * 32, kBlocksPerSm = 1;
  enum { kBias, kNeedsAll, kTable = 1 + Config::kMayNeedAll, kRows, kOrigins, kIsNeeded, kMoved };

  struct Shared {
    int spans[kWarps];  // Each warp measures the span of one sequence.
    // Each warp counts all tokens and, for each of this block's sequences, the tokens before it and
    // the sequences that rank before it.
    int all[kWarps], earlier[kWarps][kWarps + 1], longer[kWarps][kWarps + 1];
  };

  struct Sequence {
    Bias const* bias;
    int64_t stride;
    int length;
    bool needs_all;
    int first = 0, span = 0;

    __device__ bool needs(int token) const {
      return needs_all || float(bias[token * stride]) > Config::kMasked;
    }

    __device__ void measure() {
      int low = length, high = -1;
#pragma unroll 8
      for (int token = threadIdx.x % 32; token < length; token += 32) {
        if (needs(token)) low = min(low, token), high = token;
      }
      low = __reduce_min_sync(~0u, low), high = __reduce_max_sync(~0u, high);
      if (high >= 0) first = low, span = high - low + 1;
    }
  };

  __device__ static void run(Params const& params, Shared& shared) {
    Operand const& bias = params.all[kBias];
    int const warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = blockIdx.x * kWarps + warp;
    int const batch = bias.size[kRow], length = bias.size[kColumn];
    // Later kernels read the table before their own wait, so none may start until this one ends.
    wait_for_previous_grid();
    bool const needs_all = Config::kMayNeedAll && *data<float>(params, kNeedsAll) > 0;

    auto const measured = [&](int number) {
      Sequence found{row_start<Bias>(bias, {0, 0, number, 0}), bias.stride[kColumn], length,
                     needs_all};
      if (number < batch) found.measure();
      return found;
    };
    Sequence const sequence = measured(own);
    shared.spans[warp] = sequence.span;
    __syncthreads();

    // A lane counts for one of this block's sequences.
    int const served = blockIdx.x * kWarps + lane, served_span = shared.spans[lane];
    int all = 0, earlier = 0, longer = 0;
    for (int each = warp; each < batch; each += kWarps) {
      int const span = each == own ? sequence.span : measured(each).span;
      all += span, earlier += each < served ? span : 0;
      longer += each < served ? span >= served_span : span > served_span;
    }
    shared.all[warp] = all;
    shared.earlier[lane][warp] = earlier;
    shared.longer[lane][warp] = longer;
    __syncthreads();
    int const total = __reduce_add_sync(~0u, shared.all[lane]);
    int const start = __reduce_add_sync(~0u, shared.earlier[warp][lane]);
    int const rank = __reduce_add_sync(~0u, shared.longer[warp][lane]);

    int* const table = data<int>(params, kTable);
    if (own < batch) write(params, sequence, own * length, start, total);
    if (own < batch && lane == 0) table[1 + own] = start, table[2 + batch + rank] = own;
    for (int i = threadIdx.x; blockIdx.x == 0 && i < params.all[kTable].size[kColumn];
         i += kThreads) {
      if (i == 0 || i == 1 + batch || i >= 2 + 2 * batch) table[i] = total;
    }
    __threadfence();
  }

  static cudaError_t launch(Call const& call) {
    int const blocks = ceil_div(std::max<int64_t>(call.operands[kBias].size[kRow], 1), kWarps);
    return Launcher<TokenPacking>::launch(blocks, call.stream, Params(call));
  }

 private:
  template <class T>
  __device__ static T* data(Params const& params, int operand) {
    return static_cast<T*>(params.all[operand].data);
  }

  // The sequence's first token is at `place` in a padded tensor, and its span at `start` in a
  // packed one.
  __device__ static void write(Params const& params, Sequence const& sequence, int place, int start,
                               int total) {
    int* const origins = data<int>(params, kOrigins);
    for (int token = threadIdx.x % 32; token < sequence.length; token += 32) {
      bool const is_needed = sequence.needs(token);
      int const source = min(sequence.first + token, sequence.length - 1);
      data<bool>(params, kIsNeeded)[place + token] = is_needed;
      data<int>(params, kRows)[place + token] = is_needed ? start + token - sequence.first : 0;
      data<Bias>(params, kMoved)[place + token] = sequence.bias[source * sequence.stride];
      if (token < sequence.span) origins[start + token] = place + source;
      if (place + token >= total) origins[place + token] = 0;
    }
  }
};

}  // namespace tvm_cutlass
