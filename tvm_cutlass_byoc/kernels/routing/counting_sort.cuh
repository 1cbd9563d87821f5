// A stable sort of rows by their groups, in one launch and with no atomics.
//
// A block takes one group, and reads every id twice. First it counts those that come before each
// warp's share, in earlier groups or earlier in its own. Then it numbers its own from there.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

template <class Config>
struct CountingSort {
  static constexpr int kWarps = 32, kThreads = kWarps * 32, kBlocksPerSm = 1;
  enum { kIds, kEnds, kSources, kPlaces };
  using Ids = Index<kColumn, Config::kWraps, Strided<typename Config::Id, kIds>>;
  using Params = Operands<Config::kOperands>;
  struct Shared {
    int earlier[kWarps], own[kWarps];  // Each warp's rows of earlier groups, and of this one.
  };

  __device__ static void run(Params const& params, Shared& shared) {
    launch_dependents();
    grid_dependency_wait();
    sort(params.all, shared,
         [&](int row) { return Ids::template load<1>(params.all, at(row))[0]; });
  }

  template <class IdOf>
  __device__ static void sort(Operand const* operands, Shared& shared, IdOf id_of) {
    int const group = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    int const rows = operands[kIds].size[kColumn], share = ceil_div(rows, kThreads) * 32;
    int const first = warp * share;
    auto const group_of = [&](int row) {
      Position id{0, 0, 0, INT_MAX};
      if (row < rows) Ids::move(id, operands[kEnds], id_of(row));
      return id.column;
    };
    auto const output = [&](int operand) { return static_cast<int*>(operands[operand].data); };

    int earlier = 0, own = 0;
#pragma unroll 4
    for (int row = first; row < first + share; row += 32) {
      int const id = group_of(row + lane);
      earlier += id < group, own += id == group;
    }
    earlier = __reduce_add_sync(~0u, earlier), own = __reduce_add_sync(~0u, own);
    if (lane == 0) shared.earlier[warp] = earlier, shared.own[warp] = own;
    __syncthreads();

    int next = __reduce_add_sync(~0u, shared.earlier[lane] + (lane < warp ? shared.own[lane] : 0));
    if (threadIdx.x == kThreads - 1) output(kEnds)[group] = next + own;
#pragma unroll 4
    for (int row = first; row < first + share; row += 32) {
      bool const is_own = group_of(row + lane) == group;
      unsigned const lanes = __ballot_sync(~0u, is_own);
      if (is_own) {
        int const place = next + __popc(lanes & ((1u << lane) - 1));
        output(kSources)[place] = (row + lane) / Config::kRepeats;
        output(kPlaces)[row + lane] = place;
      }
      next += __popc(lanes);
    }
  }

  static cudaError_t launch(Call const& call) {
    int const groups = call.operands[kEnds].size[kColumn];
    return Launcher<CountingSort>::launch(groups, call.stream, Params(call));
  }

 private:
  __device__ static Position at(int column) { return {0, 0, 0, column}; }
};

}  // namespace tvm_cutlass
