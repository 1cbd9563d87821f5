// Merges the statistics of a team's threads, always in the same order, so that bits repeat.
// Every thread of the block takes part, and gets the statistics of its own line.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/reduction/walk.cuh"

namespace tvm_cutlass::reduction {

// A team on a row is a power of two of neighbouring threads.
template <class State>
__device__ void merge_along_row(State& total, Walk const& walk, State* warps) {
  int const depth = walk.depth.divisor;
  for (int distance = 1; distance < min(depth, 32); distance *= 2)
    total.merge(from_lane(total, threadIdx.x % 32 ^ distance));
  if (depth <= 32) {
    total = from_lane(total, threadIdx.x % 32 & -depth);  // Merges may round by their order.
    return;
  }
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
  __syncthreads();
  State const* team = &warps[(threadIdx.x & -depth) / 32];
  total = team[0];
  for (int warp = 1; warp < depth / 32; ++warp) total.merge(team[warp]);
}

// A thread holds `Count` statistics, and each run of `Tied` across its team becomes one.
template <int Tied, class State, int Count>
__device__ void merge_down_columns(State (&states)[Count], Walk const& walk, Place const& at,
                                   State (&shared)[Count][kWalkThreads]) {
  int const lanes = walk.lanes.divisor, depth = walk.depth.divisor;
  if (depth == 1 && Tied == 1) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) shared[i][threadIdx.x] = states[i];
  __syncthreads();
  for (int count = depth, half; count > 1; count = half) {
    half = (count + 1) / 2;
    if (at.has_team && at.step + half < count) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        states[i].merge(shared[i][threadIdx.x + half * lanes]);
        shared[i][threadIdx.x] = states[i];
      }
    }
    __syncthreads();
  }

  int const member = at.step * lanes + at.lane;
  auto const of_team = [&](unsigned index) -> State& {
    return shared[index % Count][threadIdx.x - member + index / Count];
  };
  if constexpr (Tied > 1) {
    for (int first = member * Tied; at.has_team && first < lanes * Count;
         first += lanes * depth * Tied) {
      State total = of_team(first);
#pragma unroll 1
      for (int i = 1; i < Tied; ++i) total.merge(of_team(first + i));
      of_team(first) = total;
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < Count; ++i)
    if (at.has_team) states[i] = of_team((at.lane * Count + i) / Tied * Tied);
}

}  // namespace tvm_cutlass::reduction
