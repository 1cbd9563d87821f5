// The functions that generated elementwise trees call.
#pragma once

#include <type_traits>

namespace tvm_cutlass {

// Unlike fmaxf and fminf, these pass a NaN on.
template <class T>
__device__ T larger(T a, T b) {
  if constexpr (std::is_same_v<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else {
    return a > b || a != a ? a : b;
  }
}

template <class T>
__device__ T smaller(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
__device__ T relu(T x) {
  return larger(x, T(0));
}

// `pow` takes some fifty instructions whatever its exponent is. A constant one leaves one branch.
template <class T>
__device__ T power(T x, T exponent) {
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 4) return (x * x) * (x * x);
  if (exponent == -1) return 1 / x;
  // The roots differ from `pow` at minus zero and minus infinity.
  T const base = x == 0 || isinf(x) ? abs(x) : x;
  return exponent == T(0.5) ? sqrt(base) : exponent == T(-0.5) ? rsqrt(base) : pow(x, exponent);
}

__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// By Horner's rule. The constant term comes first.
template <class... Higher>
__device__ float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return fmaf(polynomial(x, higher...), x, constant);
  }
}

constexpr double kLog2E = 1.4426950408889634;

// Quick functions err by under 1e-6, which rounding to 16 bits hides. A coarse one errs by under
// 1e-4, for results in fp8.
enum class Precision { kExact, kQuick, kCoarse };

template <Precision P>
struct Functions {
  template <class T>
  static constexpr bool kIsQuick = P != Precision::kExact && std::is_same_v<T, float>;

  template <class T>
  __device__ static T sigmoid(T x) {
    if constexpr (kIsQuick<T>) {
      return __fdividef(1.0f, 1.0f + quick_exp2(x * float(-kLog2E)));
    } else {
      return 1 / (1 + exp(-x));
    }
  }

  // The exact GELU. With a = |x|, x Phi(x) = max(x, 0) - a Phi(-a), and log2 Phi(-a) is smooth
  // enough for a polynomial: a minimax fit on [0, 5.6], past which a Phi(-a) is under 1e-7.
  template <class T>
  __device__ static T gelu(T x) {
    if constexpr (kIsQuick<T>) {
      float const a = fminf(fabsf(x), 5.6f);
      float const p = P == Precision::kCoarse
                          ? polynomial(a, -1.003904f, -1.12586f, -0.5039731f, -0.02295587f)
                          : polynomial(a, -0.999992192f, -1.15121138f, -0.45873639f, -0.0534654483f,
                                       0.00812019501f, -0.000782925752f, 3.48739886e-05f);
      return fmaf(-a, quick_exp2(p), relu(x));
    } else {
      return T(0.5) * x * erfc(x * T(-0.7071067811865476));
    }
  }

  // (1 + tanh u) / 2 is sigmoid(2u), which loses no digits where u is negative.
  template <class T>
  __device__ static T gelu_tanh(T x) {
    constexpr double kTwiceRootOfTwoOverPi = 1.5957691216057308;
    return x *
           sigmoid(x * (T(kTwiceRootOfTwoOverPi) + T(kTwiceRootOfTwoOverPi * 0.044715) * x * x));
  }
};

}  // namespace tvm_cutlass
