// Merges the statistics of a team's threads, always in the same order, so that bits repeat.
// Every thread of the block takes part, and gets the statistics of its own line.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/reduction/walk.cuh"

namespace tvm_cutlass::reduction {

// A team on a row is a power of two of neighbouring threads.
template <class State, int Vector>
__device__ void merge_along_row(State (&states)[Vector], Walk const& walk,
                                State (&warps)[kWalkThreads / 32]) {
  int const depth = walk.depth.divisor;
  State& total = states[0];
#pragma unroll
  for (int i = 1; i < Vector; ++i) total.merge(states[i]);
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

// Each run of `group` columns shares a statistic. A team's columns are whole runs.
template <class State, int Vector>
__device__ void merge_down_columns(State (&states)[Vector], Walk const& walk, Place const& at,
                                   int group, State (&shared)[Vector][kWalkThreads]) {
  int const lanes = walk.lanes.divisor, depth = walk.depth.divisor;
  if (depth == 1 && group == 1) return;
#pragma unroll
  for (int i = 0; i < Vector; ++i) shared[i][threadIdx.x] = states[i];
  __syncthreads();
  for (int count = depth, half; count > 1; count = half) {
    half = (count + 1) / 2;
    if (at.has_team && at.step + half < count) {
#pragma unroll
      for (int i = 0; i < Vector; ++i) {
        states[i].merge(shared[i][threadIdx.x + half * lanes]);
        shared[i][threadIdx.x] = states[i];
      }
    }
    __syncthreads();
  }

  int const member = at.step * lanes + at.lane;
  auto const column = [&](unsigned index) -> State& {
    return shared[index % Vector][threadIdx.x - member + index / Vector];
  };
  if (group > 1) {
    for (int first = member * group; at.has_team && first < lanes * Vector;
         first += lanes * depth * group) {
      State total = column(first);
#pragma unroll 1
      for (int i = 1; i < group; ++i) total.merge(column(first + i));
      column(first) = total;
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < Vector; ++i)
    if (at.has_team) states[i] = column((at.lane * Vector + i) / group * group);
}

}  // namespace tvm_cutlass::reduction
