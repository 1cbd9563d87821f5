// What a reduction keeps of the values that it has seen. Each statistic has these members:
//
//   merge(other)              Takes all that another has seen.
//   finish(count, epsilon)    Follows the last merge.
//   operator()(value)         Gives the epilogue's anchor at one of the values.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/common/math.cuh"

namespace tvm_cutlass::reduction {

struct Add {
  static constexpr float kIdentity = 0;
  __device__ static float of(float a, float b) { return a + b; }
};

struct Larger {
  static constexpr float kIdentity = -INFINITY;
  __device__ static float of(float a, float b) { return larger(a, b); }
};

struct Smaller {
  static constexpr float kIdentity = INFINITY;
  __device__ static float of(float a, float b) { return smaller(a, b); }
};

template <class Operation, bool Divides = false>
struct Total {
  using Fold = Operation;
  float total = Fold::kIdentity;

  __device__ static Total of(float value) { return {value}; }
  __device__ void merge(Total const& other) { total = Fold::of(total, other.total); }
  __device__ void finish(float count, float) { total = Divides ? total / count : total; }
  __device__ float operator()(float) const { return total; }
};

using Sum = Total<Add>;
using Mean = Total<Add, true>;
using Max = Total<Larger>;
using Min = Total<Smaller>;

struct RmsNorm {
  float squares = 0;  // The scale, once it is finished.

  __device__ static RmsNorm of(float value) { return {value * value}; }
  __device__ void merge(RmsNorm const& other) { squares += other.squares; }
  __device__ void finish(float count, float epsilon) {
    squares = rsqrtf(squares / count + epsilon);
  }
  __device__ float operator()(float value) const { return value * squares; }
};

// Chan's merge keeps the squares about the mean, so a large mean costs no digits.
struct LayerNorm {
  float count = 0, mean = 0;
  RmsNorm centred;

  __device__ void merge(LayerNorm const& other) {
    float const gap = other.mean - mean;
    float const shift = gap * __fdividef(other.count, fmaxf(count + other.count, 1));
    centred.squares += other.centred.squares + count * shift * gap;
    mean += shift, count += other.count;
  }
  __device__ void finish(float all, float epsilon) { centred.finish(all, epsilon); }
  __device__ float operator()(float value) const { return centred(value - mean); }
};

__device__ inline float quick_exp(float x) { return quick_exp2(x * float(kLog2E)); }

// The sum is of exponentials relative to the peak so far.
template <bool IsLog>
struct Exponentials {
  float peak = -FLT_MAX;  // It is finite, so that a masked value adds zero and not NaN.
  float sum = 0;          // Its logarithm or its reciprocal, once it is finished.

  __device__ static Exponentials of(float value) { return {value, 1}; }
  __device__ void merge(Exponentials const& other) {
    float const ratio = quick_exp(-fabsf(other.peak - peak));
    sum = other.peak > peak ? fmaf(sum, ratio, other.sum) : fmaf(other.sum, ratio, sum);
    peak = fmaxf(peak, other.peak);
  }
  __device__ void finish(float, float) {
    sum += peak - peak;  // An infinite peak makes every result NaN, as in PyTorch.
    sum = IsLog ? logf(sum) : 1 / sum;
  }
  __device__ float operator()(float value) const {
    return IsLog ? value - peak - sum : quick_exp(value - peak) * sum;
  }
};

using Softmax = Exponentials<false>;
using LogSoftmax = Exponentials<true>;

// One thread's part of a statistic. A value that does not count is left out with no branch, which
// would hold its load back.
template <class State>
struct Running {
  State state;

  __device__ void start(float) {}
  __device__ void add(float value, bool counts) {
    state.merge(counts ? State::of(value) : State{});
  }
  __device__ State total(float) const { return state; }
};

// Sums about the first value take a third of the instructions of a merge for each.
template <>
struct Running<LayerNorm> {
  float first = 0, sum = 0, squares = 0;

  __device__ void start(float value) { first = value; }
  __device__ void add(float value, bool counts) {
    float const gap = counts ? value - first : 0;
    sum += gap, squares = fmaf(gap, gap, squares);
  }
  __device__ LayerNorm total(float count) const {
    float const shift = __fdividef(sum, fmaxf(count, 1));
    return {count, first + shift, {larger(fmaf(-sum, shift, squares), 0.0f)}};
  }
};

// Stands for the statistic of a tree with no reduction.
struct Map {};

}  // namespace tvm_cutlass::reduction
