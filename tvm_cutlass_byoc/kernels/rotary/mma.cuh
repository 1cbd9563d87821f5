// Rotary positions in the epilogue of the mma.sync GEMM. A warp's tile holds whole heads.
#pragma once

#include "kernels/gemm/mma.cuh"
#include "kernels/rotary/registers.cuh"

namespace tvm_cutlass {

template <class Config, class Tree>
struct MmaRotaryEpilogue : MmaEpilogue<Config, Tree> {
  using Base = MmaEpilogue<Config, Tree>;
  using Base::Base, Base::kRun, Base::kStrips;
  using T = typename Config::Element;
  using Rotation = RegisterRotation<Config, T, Config::kWarpN, kRun>;

  static bool takes(Operand const* operands) {
    auto const has_runs = [&](int number, int values) {
      int const bytes = std::min<int>(values * sizeof(T), 16);
      return number < 0 || is_aligned(operands[number], kColumn, sizeof(T), bytes);
    };
    return Base::takes(operands) && has_runs(Config::kTable, 2 * kRun) &&
           has_runs(Config::kGain, kRun);
  }

  template <class Sums, class Loaded>
  __device__ void finish(Sums& sums, Loaded const& first) const {
    this->evaluate(sums, first, [&](int row, int strip, auto const& results) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        Rotation::value(sums[row / 2], strip * 4 * kRun + i, row % 2) = get<0>(results)[i];
    });
#pragma unroll
    for (int atom = 0; atom < Base::Tiling::kAtoms; ++atom)
      Rotation{this->operands, this->m}.apply(sums[atom], moved(this->corner, atom * kWarpRows, 0));
#pragma unroll
    for (int i = 0; i < Base::kRows * kStrips; ++i)
      this->store(i / kStrips, i % kStrips,
                  make_tuple(Base::anchors(sums, i / kStrips, i % kStrips)));
  }
};

template <class Config, class Tree>
using MmaRotaryGemm = MmaGemm<Config, Tree, MmaRotaryEpilogue<Config, Tree>>;

}  // namespace tvm_cutlass
