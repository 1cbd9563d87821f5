// Rotary positions in the epilogue of Hopper's GEMM. A tile holds whole heads.
#pragma once

#include "kernels/gemm/hopper.cuh"
#include "kernels/rotary/registers.cuh"

namespace tvm_cutlass {

template <class Config, class Tree, int Atoms, int Width>
struct RotaryEpilogue : HopperEpilogue<Config, Tree, Atoms, Width> {
  using Base = HopperEpilogue<Config, Tree, Atoms, Width>;
  using Base::Base;
  using Rotation = RegisterRotation<Config, typename Base::Element, Width, 2>;

  template <class Sums, class Vectors>
  __device__ void finish(Sums& sums, Vectors const& vectors, Position at) {
#pragma unroll
    for (int atom = 0; atom < Atoms; ++atom) {
#pragma unroll
      for (int i = 0; i < Width / 4; ++i) {
        auto const results = this->apply(sums[atom], vectors, atom, i / 2 * 8, i % 2, [](auto) {});
        sums[atom][2 * i] = get<0>(results)[0], sums[atom][2 * i + 1] = get<0>(results)[1];
      }
      Rotation{this->operands, this->m}.apply(sums[atom], moved(at, atom * kAtomRows, 0));
    }
    this->store(at, [&](uint8_t*, int atom, int column, int half) {
      float const* pair = &Rotation::value(sums[atom], column, half);
      return make_tuple(Pack<float, 2>{pair[0], pair[1]});
    });
  }
};

template <class Config>
struct RotaryParts : HopperGemmParts<Config> {
  template <class Tree, int Atoms, int Width>
  using Epilogue = RotaryEpilogue<Config, Tree, Atoms, Width>;
};

template <class Config, class Tree>
using RotaryGemm = HopperGemm<Config, Tree, RotaryParts<Config>>;

}  // namespace tvm_cutlass
