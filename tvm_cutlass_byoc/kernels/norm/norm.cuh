// LayerNorm and RMSNorm. A row stays in registers from its prologue to its epilogue, and its
// variance is taken about its mean, so large values cost no digits.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

template <class Config, class Prologue, class Epilogue>
struct Norm {
  static constexpr int kWidth = Config::kWidth, kVector = Config::kVector;
  static constexpr int kRowThreads = Config::kRowThreads, kRows = Config::kRows;
  static constexpr int kThreads = kRowThreads * kRows, kBlocksPerSm = 1;
  static constexpr int kRowWarps = kRowThreads / 32;
  static constexpr int kPacks = ceil_div(kWidth, (kRowThreads * kVector));
  using Before = Evaluator<Prologue>;
  using After = Evaluator<Epilogue>;
  using Shared = float[2][kRows][kRowWarps];

  struct Params {
    Operands<Config::kOperands> operands;
    unsigned rows, rows_per_inner, inner;
    float epsilon;
    int const* packing;
  };

  __device__ static float row_mean(float sum, float (&partials)[kRowWarps]) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if constexpr (kRowWarps > 1) {
      partials[threadIdx.x % kRowThreads / 32] = sum;
      __syncthreads();
      sum = 0;
#pragma unroll
      for (float partial : partials) sum += partial;
    }
    return sum / kWidth;
  }

  __device__ static void run(Params const& params, Shared& shared) {
    launch_dependents();
    Operand const* operands = params.operands.all;
    unsigned const rows = params.packing ? *params.packing : params.rows;
    int const slot = threadIdx.x / kRowThreads;
    // Threads past the last row or column repeat it, and write nothing.
    bool const has_row = blockIdx.x * kRows + slot < rows;
    unsigned const row = min(blockIdx.x * kRows + slot, rows - 1),
                   batch = row / params.rows_per_inner;
    auto const column = [](int pack) {
      return int(pack * kRowThreads + threadIdx.x % kRowThreads) * kVector;
    };
    auto const is_inside = [&](int pack) { return pack + 1 < kPacks || column(pack) < kWidth; };
    auto const at = [&](int pack) {
      return Position{int(batch / params.inner), int(batch % params.inner),
                      int(row % params.rows_per_inner), is_inside(pack) ? column(pack) : 0};
    };
    if (blockIdx.x * kRows >= rows) return grid_dependency_wait();

    // The gain and the shift are usually weights, and their trip from memory the longest wait.
    bool const may_read_early = After::may_read_early(operands);
    decltype(After::template load<kVector>(operands, {})) epilogue_sources[kPacks];
    if (!may_read_early) grid_dependency_wait();
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack)
      epilogue_sources[pack] = After::template load<kVector>(operands, at(pack));
    if (may_read_early) grid_dependency_wait();

    Pack<float, kVector> values[kPacks];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      auto const loaded = Before::template load<kVector>(operands, at(pack));
      values[pack] = get<0>(Before::apply(Pack<float, kVector>{}, loaded));
    }
    auto const sum_of = [&](auto term) {
      float sum = 0;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        float part = 0;
#pragma unroll
        for (float& value : values[pack].values) part += term(value);
        sum += is_inside(pack) ? part : 0;
      }
      return sum;
    };
    float mean = 0;
    if (Config::kSubtractsMean)
      mean = row_mean(sum_of([](float value) { return value; }), shared[0][slot]);
    float const squares = sum_of([mean](float& value) { return value -= mean, value * value; });
    float const scale = rsqrtf(row_mean(squares, shared[1][slot]) + params.epsilon);

#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
      for (float& value : values[pack].values) value *= scale;
      if (has_row && is_inside(pack))
        After::store(operands, at(pack), After::apply(values[pack], epilogue_sources[pack]));
    }
  }

  static cudaError_t launch(Call const& call) {
    int64_t const* size = call.operands[Config::kOperands - 1].size;
    int64_t const rows = size[kOuter] * size[kInner] * size[kRow];
    if (rows > INT_MAX || !Before::allows(call.operands, kVector) ||
        !After::allows(call.operands, kVector))
      return kDeclined;
    Params const params{Operands<Config::kOperands>(call),
                        unsigned(rows),
                        unsigned(size[kRow]),
                        unsigned(size[kInner]),
                        float(call.scalar),
                        call.packing};
    return Launcher<Norm>::launch(ceil_div(rows, kRows), call.stream, params);
  }
};

}  // namespace tvm_cutlass
