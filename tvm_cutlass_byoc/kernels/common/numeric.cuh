// Element types, and short vectors of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

namespace tvm_cutlass {

using cutlass::bfloat16_t;
using cutlass::float_e4m3_t;
using cutlass::float_e5m2_t;
using cutlass::half_t;

// The type that arithmetic on T is done in: float for all that CUTLASS wraps in a class.
template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
  __device__ T& operator[](int i) { return values[i]; }
  __device__ T const& operator[](int i) const { return values[i]; }
};

template <class To, class From>
__device__ To bit_cast(From const& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class To, class From>
__device__ To convert(From value) {
  return static_cast<To>(static_cast<Wide<To>>(static_cast<Wide<From>>(value)));
}

// Each to the nearest byte. Both lie in the low half of the word.
template <class Byte>
__device__ uint32_t saturate_pair(float low, float high) {
  uint32_t both;
  if constexpr (std::is_signed_v<Byte>) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(both)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
  } else {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;"
        : "=r"(both)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
  }
  return both;
}

// As a store rounds. Unlike a cast, it takes a float to the nearest byte.
template <class To, class From, int N>
__device__ Pack<To, N> convert(Pack<From, N> const& from) {
  Pack<To, N> to;
  if constexpr (std::is_same_v<From, float> && std::is_class_v<To> && sizeof(To) == 2 && N > 1) {
    // One instruction rounds two values.
    Pack<uint32_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      pairs[i / 2] = std::is_same_v<To, half_t>
                         ? bit_cast<uint32_t>(__floats2half2_rn(from[i], from[i + 1]))
                         : bit_cast<uint32_t>(__floats2bfloat162_rn(from[i], from[i + 1]));
    }
    to = bit_cast<Pack<To, N>>(pairs);
  } else if constexpr (std::is_class_v<To> && sizeof(To) == 1 && !std::is_same_v<From, To> &&
                       N > 1) {
    // One instruction rounds two values to fp8 too, and saturates.
    Pack<__nv_fp8x2_storage_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      pairs[i / 2] =
          __nv_cvt_float2_to_fp8x2({float(from[i]), float(from[i + 1])}, __NV_SATFINITE,
                                   std::is_same_v<To, float_e4m3_t> ? __NV_E4M3 : __NV_E5M2);
    }
    to = bit_cast<Pack<To, N>>(pairs);
  } else if constexpr (std::is_same_v<From, float> &&
                       (std::is_same_v<To, int8_t> || std::is_same_v<To, uint8_t>)) {
    Pack<uint16_t, (N + 1) / 2> pairs;
#pragma unroll
    for (int i = 0; i < N; i += 2) pairs[i / 2] = saturate_pair<To>(from[i], from[(i + 1) % N]);
    memcpy(&to, &pairs, sizeof(to));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = convert<To>(from[i]);
  }
  return to;
}

// Whole words move in one instruction; the compiler would copy a Pack element by element.
template <int Bytes>
using Word = std::conditional_t<
    Bytes >= 16, uint4,
    std::conditional_t<Bytes == 8, uint2,
                       std::conditional_t<Bytes == 4, uint32_t,
                                          std::conditional_t<Bytes == 2, uint16_t, uint8_t>>>>;

template <class Whole>
using Words = Pack<Word<sizeof(Whole)>, (sizeof(Whole) + 15) / 16>;

template <int N, class T>
__device__ Pack<T, N> load_pack(T const* from) {
  Words<Pack<T, N>> const words = *reinterpret_cast<Words<Pack<T, N>> const*>(from);
  return bit_cast<Pack<T, N>>(words);
}

template <class T, int N>
__device__ void store_pack(T* to, Pack<T, N> const& pack) {
  *reinterpret_cast<Words<Pack<T, N>>*>(to) = bit_cast<Words<Pack<T, N>>>(pack);
}

// The value that another lane of the warp holds.
template <class T>
__device__ T from_lane(T value, int lane) {
  uint32_t words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_sync(~0u, word, lane);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Where byte `offset` of a tile with rows of `RowBytes` lies under the swizzle of TMA and wgmma.
template <int RowBytes>
__device__ constexpr int swizzle(int offset) {
  return offset ^ ((offset >> 3) & (RowBytes - 16));
}

}  // namespace tvm_cutlass
