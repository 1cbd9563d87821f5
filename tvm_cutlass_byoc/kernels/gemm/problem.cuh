// The sizes of a GEMM, and the order in which its tiles are visited.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

// A GEMM's first two operands, as (outer, inner, m, k) and (outer, inner, n, k).
enum GemmOperand { kA, kB };

// A grouped GEMM's third operand says where each group's rows end.
constexpr int kEnds = 2;
template <class Config>
constexpr bool kIsGrouped = !std::is_void_v<typename Config::End>;

// A gated GEMM has two matrices in B, whose rows take turns in runs of this many. A lane then holds
// the same column of both products, and the tree makes one result of the two.
constexpr int kPairedRun = 8;

template <class T>
struct Paired {
  T first, second;
};

template <class Config>
constexpr int kColumnsPerResult = Config::kPaired ? 2 : 1;

struct Problem {
  int m, n, k, inner;
  int64_t batch;
  int const* packing;
  float one_over_k, epsilon;  // For moments.

  explicit Problem(Call const& call)
      : m(call.operands[kA].size[kRow]),
        n(call.operands[kB].size[kRow]),
        k(call.operands[kA].size[kColumn]),
        inner(call.operands[kA].size[kInner]),
        batch(call.operands[kA].size[kOuter] * inner),
        packing(call.packing),
        one_over_k(1.0 / k),
        epsilon(call.scalar) {}

  __device__ int live_rows() const { return packing ? *packing : m; }
};

// The threadblock swizzle. Tiles are numbered down a group of `swizzle_size` tile rows, then across
// it, then group by group. Blocks that run together then share a few rows of A and of B in L2.
template <int Rows, int Columns>
struct Raster {
  int down, across, swizzle_size;

  __host__ __device__ Raster(int m, int n, int swizzle_size)
      : down(ceil_div(unsigned(m), Rows)),
        across(ceil_div(unsigned(n), Columns)),
        swizzle_size(swizzle_size) {}

  __host__ __device__ int64_t tiles() const { return int64_t(down) * across; }

  __host__ __device__ Position corner(unsigned tile, unsigned batch = 0, unsigned inner = 1) const {
    unsigned const per_group = min(swizzle_size, down) * across;
    unsigned const top = tile / per_group * swizzle_size, within = tile % per_group;
    unsigned const height = min(swizzle_size, down - int(top));
    return {int(batch / inner), int(batch % inner), int(top + within % height) * Rows,
            int(within / height) * Columns};
  }
};

}  // namespace tvm_cutlass
