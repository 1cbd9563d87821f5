// A tree, a reduction along rows or down columns, and a tree, at any size.
//
// A result with the shape of the input, as a norm's is, reads that input a second time. Where lines
// are too few to fill the GPU they are split over blocks, and the same kernel runs once for each
// phase. Partial statistics then pass through the workspace, with no atomics.
#pragma once

#include <numeric>

#include "kernels/common/tree.cuh"
#include "kernels/reduction/statistics.cuh"
#include "kernels/reduction/teams.cuh"

namespace tvm_cutlass::reduction {

template <class Config, class Prologue, class Epilogue>
struct Streaming {
  using State = typename Config::Statistic;
  using Before = Evaluator<Prologue>;
  using After = Evaluator<Epilogue>;
  static constexpr int kVector = Config::kVector, kUnroll = Config::kUnroll;
  static constexpr int kGroup = Config::kGroup, kBranches = Config::kBranches;
  static constexpr int kBranchOperands = Config::kOperands / kBranches;
  static constexpr bool kIsDown = Config::kIsDown, kKeepsShape = Config::kKeepsShape;
  static constexpr bool kReduces = !std::is_same_v<State, Map>;
  // A thread's columns share statistics in runs. A group of columns may tie several of those.
  static constexpr int kRun = kIsDown ? std::gcd(kGroup, kVector) : kVector;
  static constexpr int kStates = kVector / kRun, kTied = kIsDown ? kGroup / kRun : 1;
  static constexpr int kThreads = kWalkThreads, kBlocksPerSm = Config::kBlocksPerSm;
  static constexpr bool kPrefersL1 = true;  // Loads in flight each hold a line of it.
  using Shared = State[kStates][kReduces && kIsDown ? kThreads : kThreads / 32];
  using Values = Pack<float, kVector>;

  enum class Phase { kWhole, kPartial, kMerge, kApply };

  struct Params {
    Operands<Config::kOperands> operands;
    Walk walk;
    Phase phase;
    State *totals, *partials;
    float count, epsilon;
  };

  __device__ static Position position(Place const& at, int along) {
    if constexpr (kIsDown) return {at.outer, at.inner, along, at.line * kVector};
    return {at.outer, at.inner, at.line, along * kVector};
  }

  __device__ static void run(Params const& params, Shared& shared) {
    Operand const* operands =
        &params.operands.all[kBranches > 1 ? blockIdx.y * kBranchOperands : 0];
    Place const at = params.walk.place();
    grid_dependency_wait();
    if constexpr (kReduces) {
      params.phase == Phase::kMerge ? merge(params, operands, at, shared)
                                    : reduce(params, operands, at, shared);
    } else {
      params.walk.template along<kUnroll>(
          at, [&](int i) { return After::template load<kVector>(operands, position(at, i)); },
          [&](Step step, auto const& loaded) {
            if (step.is_inside)
              After::store(operands, position(at, step.index), After::apply(Values{}, loaded));
          });
    }
  }

  __device__ static void reduce(Params const& params, Operand const* operands, Place const& at,
                                Shared& shared) {
    Walk const& walk = params.walk;
    int64_t const first = (int64_t(at.batch) * walk.lines + at.line) * kStates;
    State states[kStates];
    if (params.phase != Phase::kApply) {
      accumulate(walk, operands, at, states);
      if constexpr (kIsDown) {
        merge_down_columns<kTied>(states, walk, at, shared);
      } else {
        merge_along_row(states[0], walk, shared[0]);
      }
    } else if (at.has_line) {
#pragma unroll
      for (int i = 0; i < kStates; ++i) states[i] = params.totals[(first + i) / kTied];
    }

    bool const leads = at.has_line && at.step == 0;
    if (params.phase == Phase::kPartial) {
#pragma unroll
      for (int i = 0; i < kStates; ++i)
        if (leads && (first + i) % kTied == 0)
          params.partials[(first + i) / kTied * walk.splits.divisor + at.split] = states[i];
      return;
    }
#pragma unroll
    for (State& state : states) state.finish(params.count, params.epsilon);
    if constexpr (kKeepsShape) {
      apply(walk, operands, at, states);
    } else if (leads) {
      Pack<float, kStates> totals;
#pragma unroll
      for (int i = 0; i < kStates; ++i) totals[i] = states[i](0);
      After::run(operands, position(at, 0), totals);
    }
  }

  __device__ static void accumulate(Walk const& walk, Operand const* operands, Place const& at,
                                    State (&states)[kStates]) {
    Running<State> running[kStates];
    walk.along<kUnroll>(
        at, [&](int i) { return Before::template load<kVector>(operands, position(at, i)); },
        [&](Step step, auto const& loaded) {
          Values const values = get<0>(Before::apply(Values{}, loaded));
#pragma unroll
          for (int i = 0; i < kVector; ++i) {
            if (step.is_first && i % kRun == 0) running[i / kRun].start(values[i]);
            running[i / kRun].add(values[i], step.is_inside);
          }
        });
#pragma unroll
    for (int i = 0; i < kStates; ++i) states[i] = running[i].total(float(walk.steps(at)) * kRun);
  }

  // Here a line is one statistic's row of partials.
  __device__ static void merge(Params const& params, Operand const* operands, Place const& at,
                               Shared& shared) {
    Walk const& walk = params.walk;
    int64_t const number = int64_t(at.batch) * walk.lines + at.line;
    State total;
    walk.along<kMergeUnroll>(
        at, [&](int split) { return params.partials[number * walk.length + split]; },
        [&](Step step, State const& partial) { total.merge(step.is_inside ? partial : State{}); });
    merge_along_row(total, walk, shared[0]);
    if (!at.has_line || at.step > 0) return;
    if constexpr (kKeepsShape) {
      params.totals[number] = total;
    } else {
      total.finish(params.count, params.epsilon);
      Position const place{at.outer, at.inner, kIsDown ? 0 : at.line, kIsDown ? at.line : 0};
      After::run(operands, place, Pack<float, 1>{total(0)});
    }
  }

  // The second reading goes backwards, since the end of the first is still in the caches.
  __device__ static void apply(Walk const& walk, Operand const* operands, Place const& at,
                               State const (&states)[kStates]) {
    auto const mirrored = [&](int i) { return position(at, at.end - 1 - (i - at.begin)); };
    walk.along<kUnroll>(
        at,
        [&](int i) {
          return make_tuple(Before::template load<kVector>(operands, mirrored(i)),
                            After::template load<kVector>(operands, mirrored(i)));
        },
        [&](Step step, auto const& loaded) {
          Values values = get<0>(Before::apply(Values{}, get<0>(loaded)));
#pragma unroll
          for (int i = 0; i < kVector; ++i) values[i] = states[i / kRun](values[i]);
          if (step.is_inside)
            After::store(operands, mirrored(step.index), After::apply(values, get<1>(loaded)));
        });
  }

  // `runtime_setting` is the most lanes that a team on columns should have.
  static cudaError_t launch(Call const& call) {
    int64_t const* size = call.operands[Config::kShapeOperand].size;
    if (size[kColumn] % kVector) return kDeclined;
    for (int branch = 0; branch < kBranches; ++branch) {
      Operand const* operands = call.operands + branch * kBranchOperands;
      if (!Before::allows(operands, kVector) ||
          !After::allows(operands, kKeepsShape ? kVector : kStates))
        return kDeclined;
    }
    int const rows = size[kRow], vectors = size[kColumn] / kVector;
    Lines const lines{size[kOuter], size[kInner], kIsDown ? vectors : rows,
                      kIsDown ? rows : vectors};
    int capacity;
    TVM_CUTLASS_TRY(Launcher<Streaming>::capacity(capacity));

    float const count = kIsDown ? float(rows) * kGroup : float(size[kColumn]);
    State* const totals = static_cast<State*>(call.workspace);
    int64_t const states = lines.outer * lines.inner * lines.count * kStates / kTied;
    auto const run = [&](Phase phase, Walk const& walk) {
      if (!walk.fits_an_int()) return kDeclined;
      State* const partials = phase == Phase::kWhole ? nullptr : totals + states;
      Params const params{Operands<Config::kOperands>(call),
                          walk,
                          phase,
                          totals,
                          partials,
                          count,
                          float(call.scalar)};
      return Launcher<Streaming>::launch(dim3(walk.blocks(), kBranches), call.stream, params);
    };

    int const lanes = kIsDown ? lanes_for(lines, call.runtime_setting) : 1;
    int depth = depth_for(ceil_div(lines.length, kUnroll), lanes);
    if constexpr (!kReduces) return run(Phase::kWhole, Walk(lines, lanes, depth, depth * kUnroll));
    if constexpr (!kKeepsShape) {
      // Where lines are many, a shallow team saves merging. A warp still reads a row together.
      int64_t const wanted = kWaves * capacity * kThreads * kStates / (states * kBranches);
      depth = std::min(depth, depth_for(std::max<int64_t>(wanted, kIsDown ? 1 : 32), lanes));
    }
    Walk const whole(lines, lanes, depth, std::max(lines.length, 1));
    int64_t const room = kBranches > 1 ? 0 : call.workspace_bytes / sizeof(State) / states;
    int const rounds = ceil_div(lines.length, depth * kUnroll);
    int const splits = std::min<int64_t>({capacity / whole.blocks(), rounds, room - 1});
    if (rounds <= kFewRounds || splits < kFewestSplits) return run(Phase::kWhole, whole);

    Walk const split(lines, lanes, depth, ceil_div(rounds, splits) * depth * kUnroll);
    Lines const partials{lines.outer, lines.inner, lines.count * kStates / kTied,
                         split.splits.divisor};
    int const merging = depth_for<false>(ceil_div(partials.length, kMergeUnroll), 1);
    TVM_CUTLASS_TRY(run(Phase::kPartial, split));
    TVM_CUTLASS_TRY(run(Phase::kMerge, Walk(partials, 1, merging, partials.length)));
    return kKeepsShape ? run(Phase::kApply, split) : cudaSuccess;
  }

 private:
  static constexpr int64_t kWaves = 2;
  static constexpr int kMergeUnroll = 4;
  // Short of these, a split saves less than its launches cost.
  static constexpr int kFewRounds = 4, kFewestSplits = 3;

  // Tiles are as even as they can be, and hold whole groups.
  static int lanes_for(Lines const& lines, int most) {
    constexpr int kUnit = kGroup / std::gcd(kGroup, kVector);
    int const units = lines.count / kUnit;
    return ceil_div(units, ceil_div(units, std::max(most / kUnit, 1))) * kUnit;
  }

  // The least depth, up to a whole block's, that covers `wanted` and leaves few threads idle.
  template <bool IsDown = kIsDown>
  static int depth_for(int64_t wanted, int lanes) {
    int const most = kThreads / lanes;
    int depth = 1;
    while (depth < std::min<int64_t>(wanted, most)) depth = IsDown ? depth + 1 : depth * 2;
    return most / (most / depth);
  }
};

}  // namespace tvm_cutlass::reduction
