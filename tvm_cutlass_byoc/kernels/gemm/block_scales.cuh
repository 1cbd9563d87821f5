// The scales of a block-scaled GEMM. A main loop applies them as it adds its fp8 sums up in fp32.
#pragma once

#include "kernels/gemm/problem.cuh"

namespace tvm_cutlass {

constexpr int kScaledBlock = 128;
enum { kScalesOfA = 2, kScalesOfB };

// A warp holds 16 rows in each of `Atoms` atoms, which start `Apart` rows from each other.
template <class Config, int Atoms, int Apart>
struct BlockScales {
  static_assert(kScaledBlock % Config::kTileN == 0, "A tile has one scale of B at each depth.");

  // The scales at one depth. They meet only in `apply`, so nothing waits for their loads till then.
  struct Loaded {
    float a[Atoms][2], b;
    __device__ float apply(float sum, int atom, int half) const {
      return sum * (a[atom][half] * b);
    }

    // The scales that a lane of this one's quad loaded. A quad's lanes hold the same rows.
    __device__ Loaded of_lane(int lane) const {
      Loaded found{{}, 1};
#pragma unroll
      for (int i = 0; i < Atoms * 2; ++i)
        found.a[i / 2][i % 2] = __shfl_sync(~0u, a[i / 2][i % 2] * b, lane, 4);
      return found;
    }
  };

  Operand const* operands;
  Position corner;  // The warp's.

  // Past an edge these are other scales, whose results are dropped or whose sums are zero.
  __device__ Loaded load(int k) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < Atoms * 2; ++i)
      loaded.a[i / 2][i % 2] = scale(kScalesOfA, corner.row + i / 2 * Apart + lane_row(i % 2), k);
    loaded.b = scale(kScalesOfB, corner.column / kScaledBlock, k);
    return loaded;
  }

 private:
  __device__ float scale(int operand, int row, int k) const {
    Operand const& scales = operands[operand];
    int const block = min(k / kScaledBlock, int(scales.size[kColumn]) - 1);
    Position const at{corner.outer, corner.inner, min(row, int(scales.size[kRow]) - 1), 0};
    return row_start<float>(scales, at)[block * scales.stride[kColumn]];
  }
};

struct Unscaled {
  __device__ Unscaled(Operand const*, Position) {}
  __device__ Unscaled load(int) const { return *this; }
  __device__ Unscaled of_lane(int) const { return *this; }
  template <class Sum>
  __device__ Sum apply(Sum sum, int, int) const {
    return sum;
  }
};

template <class Config, int Atoms, int Apart = kWarpRows>
using ScalesFor =
    std::conditional_t<Config::kScalesBlocks, BlockScales<Config, Atoms, Apart>, Unscaled>;

}  // namespace tvm_cutlass
