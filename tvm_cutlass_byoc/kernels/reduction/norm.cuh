// A reduction over rows that stay in registers from the prologue to the epilogue, such as a norm or
// a softmax. A variance is taken about the mean, so large values cost no digits.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"
#include "kernels/reduction/statistics.cuh"

namespace tvm_cutlass::reduction {

template <class Config, class Prologue, class Epilogue>
struct Norm {
  static constexpr int kWidth = Config::kWidth, kVector = Config::kVector;
  static constexpr int kRowThreads = Config::kRowThreads, kRows = Config::kRows;
  static constexpr int kThreads = kRowThreads * kRows, kBlocksPerSm = 1;
  static constexpr int kRowWarps = ceil_div(kRowThreads, 32);
  static constexpr int kPacks = ceil_div(kWidth, (kRowThreads * kVector));
  using State = typename Config::Statistic;
  using Before = Evaluator<Prologue>;
  using After = Evaluator<Epilogue>;
  using Shared = float[2][kRows][kRowWarps];

  struct Params {
    Operands<Config::kOperands> operands;
    unsigned rows, rows_per_inner, inner;
    float epsilon;
    int const* packing;
  };

  template <class Fold>
  __device__ static float over_threads(float total, float (&partials)[kRowWarps]) {
#pragma unroll
    for (int distance = kRowThreads / kRowWarps / 2; distance > 0; distance /= 2)
      total = Fold::of(total, __shfl_xor_sync(~0u, total, distance));
    if constexpr (kRowWarps > 1) {
      partials[threadIdx.x % kRowThreads / 32] = total;
      __syncthreads();
      total = Fold::kIdentity;
#pragma unroll
      for (float partial : partials) total = Fold::of(total, partial);
    }
    return total;
  }

  // Gives what takes a value to its anchor. `over_row(fold, pass, term)` folds a term of each value
  // of the row, and that term may change the value.
  template <class OverRow>
  __device__ static auto reduce(OverRow over_row, float epsilon) {
    auto const itself = [](float value) { return value; };
    if constexpr (std::is_same_v<State, LayerNorm> || std::is_same_v<State, RmsNorm>) {
      float mean = 0;
      if constexpr (std::is_same_v<State, LayerNorm>) mean = over_row(Add{}, 0, itself) / kWidth;
      RmsNorm centred{over_row(Add{}, 1, [=](float& x) { return x -= mean, x * x; })};
      centred.finish(kWidth, epsilon);
      return centred;
    } else if constexpr (std::is_same_v<State, Softmax>) {
      float const peak = over_row(Larger{}, 0, itself);
      float const scale = 1 / over_row(Add{}, 1, [=](float& x) { return x = quick_exp(x - peak); });
      return [=](float x) { return x * scale; };
    } else if constexpr (std::is_same_v<State, LogSoftmax>) {
      float const peak = over_row(Larger{}, 0, itself);
      float const shift = logf(over_row(Add{}, 1, [=](float& x) { return quick_exp(x -= peak); }));
      return [=](float x) { return x - shift; };
    } else {
      State total{over_row(typename State::Fold{}, 0, itself)};
      total.finish(kWidth, epsilon);
      return total;
    }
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
    auto const over_row = [&](auto fold, int pass, auto term) {
      using Fold = decltype(fold);
      float total = Fold::kIdentity;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        float part = Fold::kIdentity;
#pragma unroll
        for (float& value : values[pack].values) part = Fold::of(part, term(value));
        total = Fold::of(total, is_inside(pack) ? part : Fold::kIdentity);
      }
      return over_threads<Fold>(total, shared[pass][slot]);
    };
    auto const anchor = reduce(over_row, params.epsilon);

#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
      for (float& value : values[pack].values) value = anchor(value);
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

}  // namespace tvm_cutlass::reduction
