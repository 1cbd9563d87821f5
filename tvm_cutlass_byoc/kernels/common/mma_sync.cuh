// CuTe's warp-level atoms. accumulator.cuh says where their 16x8 sums lie.
#pragma once

#include <cutlass/arch/memory_sm75.h>
#include <cutlass/layout/matrix.h>

#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

#include "kernels/common/numeric.cuh"

namespace tvm_cutlass {

template <class A, class B>
using IntegerAtom =
    std::conditional_t<std::is_signed_v<A>,
                       std::conditional_t<std::is_signed_v<B>, cute::SM80_16x8x32_S32S8S8S32_TN,
                                          cute::SM80_16x8x32_S32S8U8S32_TN>,
                       std::conditional_t<std::is_signed_v<B>, cute::SM80_16x8x32_S32U8S8S32_TN,
                                          cute::SM80_16x8x32_S32U8U8S32_TN>>;

template <class A, class B>
using Float8Atom = std::conditional_t<
    std::is_same_v<A, float_e4m3_t>,
    std::conditional_t<std::is_same_v<B, float_e4m3_t>, cute::SM89_16x8x32_F32E4M3E4M3F32_TN,
                       cute::SM89_16x8x32_F32E4M3E5M2F32_TN>,
    std::conditional_t<std::is_same_v<B, float_e4m3_t>, cute::SM89_16x8x32_F32E5M2E4M3F32_TN,
                       cute::SM89_16x8x32_F32E5M2E5M2F32_TN>>;

template <class T>
using HalfAtom = std::conditional_t<std::is_same_v<T, half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                    cute::SM80_16x8x16_F32BF16BF16F32_TN>;

// Four 8x8 matrices of 16-bit elements; each lane names one row.
template <class Layout = cutlass::layout::RowMajor>
__device__ cutlass::Array<uint32_t, 4> load_matrices(void const* row) {
  cutlass::Array<uint32_t, 4> registers;
  cutlass::arch::ldsm<Layout, 4>(registers, row);
  return registers;
}

// sums += A B, 32 bytes deep.
template <class A, class B = A, class Sum>
__device__ void mma_sync(Sum* sums, uint32_t const* a, uint32_t const* b) {
  using Atom =
      std::conditional_t<std::is_integral_v<A>, IntegerAtom<A, B>,
                         std::conditional_t<sizeof(A) == 1, Float8Atom<A, B>, HalfAtom<A>>>;
  auto* c = reinterpret_cast<std::remove_extent_t<typename Atom::CRegisters>*>(sums);
  Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
}

}  // namespace tvm_cutlass
