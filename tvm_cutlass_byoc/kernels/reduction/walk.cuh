// How the threads of a grid share out a batch of matrices.
//
// A *line* is a row, or a vector of columns from top to bottom. A *team* of `lanes` by `depth`
// threads takes `lanes` neighbouring lines, and one of the `splits` spans of their length. A block
// holds as many teams as fit. All of these are arguments, so one kernel serves every shape.
#pragma once

#include <cutlass/fast_math.h>

#include "kernels/common/launch.cuh"

namespace tvm_cutlass::reduction {

constexpr int kWalkThreads = 256;

struct Lines {
  int64_t outer, inner;
  int count, length;  // A matrix has `count` lines, each of `length` elements.
};

// One thread's part of a walk.
struct Place {
  int outer, inner, batch, line, split;
  int lane, step;  // Across its team, and along it.
  int begin, end;  // Its team's span, which is empty for a thread with no line.
  bool has_team, has_line;
};

struct Step {
  int index;
  bool is_first, is_inside;
};

struct Walk {
  cutlass::FastDivmod lanes, depth, tiles, splits, inner;
  int lines, length, span, teams_a_block;
  int64_t teams;

  Walk(Lines const& all, int lanes, int depth, int span)
      : lanes(lanes),
        depth(depth),
        tiles(ceil_div(all.count, lanes)),
        splits(std::max<int64_t>(ceil_div(int64_t(all.length), span), 1)),
        inner(all.inner),
        lines(all.count),
        length(all.length),
        span(span),
        teams_a_block(kWalkThreads / (lanes * depth)),
        teams(all.outer * all.inner * tiles.divisor * splits.divisor) {}

  int64_t blocks() const { return ceil_div(teams, teams_a_block); }
  bool fits_an_int() const { return teams <= INT_MAX - kWalkThreads; }

  __device__ Place place() const {
    Place at;
    int tile;
    int const slot = depth.divmod(at.step, lanes.divmod(at.lane, threadIdx.x));
    int const team = blockIdx.x * teams_a_block + slot;
    at.batch = splits.divmod(at.split, tiles.divmod(tile, team));
    at.outer = inner.divmod(at.inner, at.batch);
    at.line = tile * lanes.divisor + at.lane;
    at.has_team = slot < teams_a_block && team < teams;
    at.has_line = at.has_team && at.line < lines;
    at.begin = at.split * span;
    at.end = at.begin + (at.has_line ? min(span, length - at.begin) : 0);
    return at;
  }

  // How many times `along` gives a thread a step that is inside its span.
  __device__ int steps(Place const& at) const {
    return depth.div(at.end - at.begin - at.step + depth.divisor - 1);
  }

  // Calls `use(step, load(step.index))` along a thread's part of its span, with `Unroll` loads in
  // flight. A load past the end repeats the last.
  template <int Unroll, class Load, class Use>
  __device__ void along(Place const& at, Load load, Use use) const {
    int const stride = depth.divisor;
#pragma unroll 1
    for (int first = at.begin + at.step; first < at.end; first += Unroll * stride) {
      decltype(load(0)) loaded[Unroll];
#pragma unroll
      for (int i = 0; i < Unroll; ++i) loaded[i] = load(min(first + i * stride, at.end - 1));
#pragma unroll
      for (int i = 0; i < Unroll; ++i) {
        int const index = first + i * stride;
        use(Step{index, i == 0 && first == at.begin + at.step, i == 0 || index < at.end},
            loaded[i]);
      }
    }
  }
};

}  // namespace tvm_cutlass::reduction
