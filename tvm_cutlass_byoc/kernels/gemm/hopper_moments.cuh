// Finds the moments of A's rows in the stages of Hopper's GEMM, while wgmma reads them too.
//
// The warps that multiply also sum the rows, because wide tiles leave too few registers for more
// warps.
#pragma once

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/moments.cuh"

namespace tvm_cutlass {

// A lane has two rows of each atom. Without `kFusesMoments`, this does nothing.
template <class Config, int Atoms>
struct StageMoments {
  Moments<Config> rows[Atoms * 2];
  bool are_new = true;  // Otherwise the tile before had the same rows, and found them.

  __device__ void start_tile() {
    if (!are_new) return;
#pragma unroll
    for (auto& row : rows) row = {};
  }

  // `first` is the warp's first row in the stage. The swizzle only reorders a row, so it needs no
  // undoing. TMA could overtake these reads, but they land before the next step releases the stage.
  __device__ void add(uint8_t const* first) {
    if constexpr (Config::kFusesMoments) {
      if (!are_new) return;
      int const lane = threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < Atoms * 4; ++i) {
        int const row = i / 4 * kAtomRows + lane_row(i / 2 % 2);
        // Neighbouring rows start in opposite halves, and so in different banks.
        uint8_t const* chunk = first + row * kTileRowBytes + (lane % 8 ^ i % 2 * 4) * 16;
        rows[i / 2].add_16_bytes(reinterpret_cast<typename Config::A const*>(chunk));
      }
    }
  }

  // Stores new moments, and puts them in the place of those that the epilogue would have read.
  template <class Epilogue, class Vectors>
  __device__ void finish(Epilogue const& epilogue, Problem const& problem, Position at,
                         Vectors& vectors) {
    if constexpr (Config::kFusesMoments) {
      if (are_new) store(epilogue.operands, epilogue.m, epilogue.lane, problem, at);
      auto const replace = [&](auto source, auto vector) {
        constexpr int kNumber = decltype(source)::kNumber;
        if constexpr (kNumber == Config::kScale || kNumber == Config::kMean) {
#pragma unroll
          for (int i = 0; i < Atoms * 4; ++i)
            vector.values[i / 2][i % 2] =
                kNumber == Config::kScale ? rows[i / 2].scale : rows[i / 2].mean;
        }
        return vector;
      };
      vectors = Epilogue::Evaluate::map_sources(replace, vectors);
    }
  }

 private:
  __device__ void store(Operand const* operands, int m, int lane, Problem const& problem,
                        Position at) {
#pragma unroll
    for (int i = 0; i < Atoms * 2; ++i) {
      Position const row = moved(at, i / 2 * 64 + lane_row(i % 2), 0);
      rows[i].template finish<4>(problem, operands[kA], row, row.row < m);
      if (at.column == 0 && lane % 4 == 0 && row.row < m) rows[i].store(operands, row);
    }
  }
};

}  // namespace tvm_cutlass
