// The choice of experts and the sort by expert in one launch, for a few tokens. Each block of the
// sort chooses for every token itself, so no block waits for another.
#pragma once

#include "kernels/routing/counting_sort.cuh"
#include "kernels/routing/top_k.cuh"

namespace tvm_cutlass {

// The top-k's operands come first in a call, and the sort's follow.
template <class Config>
struct Router {
  using Choice = TopK<Config>;
  using Sort = CountingSort<Config>;
  using Params = Operands<Config::kOperands>;
  static constexpr int kThreads = Sort::kThreads, kBlocksPerSm = 1;
  static constexpr int kFirstOfSort = Choice::kShares + Config::kHasShares;

  struct Shared : Sort::Shared {
    int ids[Config::kMostRows * 32];
  };

  __device__ static void run(Params const& params, Shared& shared) {
    Operand const& columns = params.all[Choice::kColumns];
    int const lane = threadIdx.x % 32, count = columns.size[kColumn];
    launch_dependents();
    grid_dependency_wait();
    for (int row = threadIdx.x / 32; row < columns.size[kRow]; row += Sort::kWarps) {
      int const own = Choice::choose(params.all, row);
      if (lane < count) shared.ids[row * count + lane] = own;
      if (row % gridDim.x == blockIdx.x) Choice::store(params.all, row, own);
    }
    __syncthreads();
    Sort::sort(params.all + kFirstOfSort, shared, [&](int row) { return shared.ids[row]; });
  }

  static cudaError_t launch(Call const& call) {
    if (call.operands[Choice::kScores].size[kRow] > Config::kMostRows) return kDeclined;
    int const groups = call.operands[kFirstOfSort + Sort::kEnds].size[kColumn];
    return Launcher<Router>::launch(groups, call.stream, Params(call));
  }
};

}  // namespace tvm_cutlass
