// The moments of A's rows: each one's mean, and the scale that would give it a variance of 1. For
// an RMSNorm the variance is about zero.
//
// They let a GEMM stand for the norm before it. Hopper's can take them from the tiles that it
// multiplies. For any other, a kernel of their own runs first.
#pragma once

#include "kernels/common/row_sums.cuh"
#include "kernels/gemm/problem.cuh"

namespace tvm_cutlass {

// In one pass, as the mean of the squares less the square of the mean.
template <class Config>
struct Moments : RowSums {
  float mean, scale;

  // Adds up the `Lanes` neighbours that share the row of A at `at`. The whole warp calls this.
  template <int Lanes>
  __device__ void finish(Problem const& problem, Operand const& a, Position at, bool has_row) {
    float variance = variance_over<Lanes>(problem);
    if constexpr (Config::kSubtractsMean) {
      // Where the mean is over 128 deviations, the subtraction leaves the variance too few digits.
      // Such a row is summed again, about its first value.
      bool const cancels = has_row && variance < 0x1p-14f * mean * mean;
      if (__any_sync(~0u, cancels)) {
        auto const* row = row_start<typename Config::A>(a, at);
        float const pivot = cancels ? float(*row) : 0;
        Moments shifted;
#pragma unroll 1
        for (int k = threadIdx.x % Lanes; cancels && k < problem.k; k += Lanes)
          shifted.add(Pack<float, 1>{float(row[k * a.stride[kColumn]]) - pivot});
        float const exact = shifted.template variance_over<Lanes>(problem);
        if (cancels) variance = exact, mean = pivot + shifted.mean;
      }
    }
    // A constant row normalizes to zeros. Any other scale would magnify its product's rounding.
    scale = variance <= 0 ? 0 : rsqrtf(variance + problem.epsilon);
  }

  // Sets the mean too.
  template <int Lanes>
  __device__ float variance_over(Problem const& problem) {
    reduce<Lanes, Config::kSubtractsMean>();
    mean = Config::kSubtractsMean ? sum * problem.one_over_k : 0;
    return squares * problem.one_over_k - mean * mean;
  }

  __device__ void store(Operand const* operands, Position at) const {
    *row_start<float>(operands[Config::kScale], at) = scale;
    if constexpr (Config::kMean >= 0) *row_start<float>(operands[Config::kMean], at) = mean;
  }
};

// A warp for each row of A.
template <class Config>
struct MomentsKernel {
  using T = typename Config::A;
  using Shared = char;
  static constexpr int kRows = 8, kThreads = kRows * 32, kBlocksPerSm = 1, kVector = 16 / sizeof(T);

  struct Params {
    Operands<Config::kOperands> operands;
    Problem problem;
    bool is_vectorized;
  };

  __device__ static void run(Params const& params, Shared&) {
    launch_dependents();
    Problem const& problem = params.problem;
    Operand const& matrix = params.operands.all[kA];
    unsigned const lane = threadIdx.x % 32, row = blockIdx.x * kRows + threadIdx.x / 32;
    int const batch = row / problem.m, width = matrix.size[kColumn];
    Position const at{batch / problem.inner, batch % problem.inner, int(row % problem.m), 0};
    T const* values = row_start<T>(matrix, at);
    bool const has_row = batch < problem.batch && at.row < problem.live_rows();
    grid_dependency_wait();
    if (!has_row) return;

    Moments<Config> moments;
    if (params.is_vectorized) {
#pragma unroll 4
      for (int k = lane * kVector; k < width; k += 32 * kVector) moments.add_16_bytes(values + k);
    } else {
      for (int k = lane; k < width; k += 32)
        moments.add(Pack<T, 1>{values[k * matrix.stride[kColumn]]});
    }
    moments.template finish<32>(problem, matrix, at, true);
    if (lane == 0) moments.store(params.operands.all, at);
  }

  static cudaError_t launch(Call const& call) {
    Problem const problem(call);
    Operand const& matrix = call.operands[kA];
    if (problem.batch * problem.m > INT_MAX) return kDeclined;
    bool const is_vectorized =
        matrix.size[kColumn] % kVector == 0 && is_aligned(matrix, kColumn, sizeof(T), 16);
    return Launcher<MomentsKernel>::launch(
        ceil_div(problem.batch * problem.m, kRows), call.stream,
        {Operands<Config::kOperands>(call), problem, is_vectorized});
  }
};

template <class Config>
cudaError_t launch_moments(Call const& call) {
  if constexpr (Config::kScale < 0) {
    return cudaSuccess;
  } else {
    return MomentsKernel<Config>::launch(call);
  }
}

}  // namespace tvm_cutlass
