// Rotary positions in the epilogue of the GEMM that projects Q, K and V.
//
// A tile holds whole heads. A column and its partner are then in the same lane's registers, and the
// four lanes of a row hold all that a head's norm needs.
#pragma once

#include "kernels/gemm/hopper.cuh"
#include "kernels/rotary/rotary.cuh"

namespace tvm_cutlass {

template <class Config, class Tree, int Atoms, int Width>
struct RotaryEpilogue : HopperEpilogue<Config, Tree, Atoms, Width> {
  using Base = HopperEpilogue<Config, Tree, Atoms, Width>;
  using Base::Base;
  using T = typename Base::Element;
  static constexpr int kHead = Config::kHead, kDistance = Config::kDistance;
  static_assert(Width % kHead == 0 && (kDistance == 1 || kDistance % 8 == 0));

  template <class Sums, class Vectors>
  __device__ void finish(Sums& sums, Vectors const& vectors, Position at) {
#pragma unroll
    for (int atom = 0; atom < Atoms; ++atom) {
#pragma unroll
      for (int i = 0; i < Width / 4; ++i) {
        auto const results = this->apply(sums[atom], vectors, atom, i / 2 * 8, i % 2, [](auto) {});
        sums[atom][2 * i] = get<0>(results)[0], sums[atom][2 * i + 1] = get<0>(results)[1];
      }
      if (at.column < Config::kRotatedColumns) {
        if constexpr (Config::kGain >= 0) normalize(sums[atom], at.column);
        rotate(sums[atom], moved(at, atom * kAtomRows, 0));
      }
    }
    this->store(at, [&](uint8_t*, int atom, int column, int half) {
      float const* pair = &value(sums[atom], column, half);
      return make_tuple(Pack<float, 2>{pair[0], pair[1]});
    });
  }

 private:
  // Whether the head at this column is rotated. The tile's first head is known to be. Only single
  // values depend on this, since a branch would keep the table's loads from flying together.
  __device__ static bool is_rotated(int column) {
    return Config::kRotatedColumns % Width == 0 || column < Config::kRotatedColumns;
  }

  // The register of `column`, where that counts this lane's own two among each 8. With K split,
  // the accumulator is wider than `Width`, and its first columns hold the totals.
  template <class Accumulator>
  __device__ static float& value(Accumulator& sums, int column, int half) {
    return sums[column / 8 * 4 + half * 2 + column % 2];
  }

  template <class Accumulator>
  __device__ void normalize(Accumulator& sums, int first_column) const {
    T const* gains = static_cast<T const*>(this->operands[Config::kGain].data) + lane_column();
#pragma unroll
    for (int head = 0; head < Width; head += kHead) {
      bool const is_wanted = is_rotated(first_column + head);
      float scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        RowSums row;
#pragma unroll
        for (int j = head; j < head + kHead; j += 8)
          row.add(Pack<float, 2>{value(sums, j, half), value(sums, j + 1, half)});
        row.reduce<4>();
        scales[half] = rsqrtf(row.squares / kHead + float(Config::kHeadEpsilon));
      }
#pragma unroll
      for (int j = head; j < head + kHead; j += 8) {
        auto const gain =
            convert<float>(load_pack<2>(gains + (is_wanted ? first_column : -head) + j));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (is_wanted) value(sums, j + i % 2, i / 2) *= scales[i / 2] * gain[i % 2];
        }
      }
    }
  }

  // Each entry of the table is loaded once, for all the heads of the tile.
  template <class Accumulator>
  __device__ void rotate(Accumulator& sums, Position at) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Position const row{0, 0, min(at.row + lane_row(half), this->m - 1), 0};
      T const* table = row_start<T>(this->operands[Config::kTable], row) + 2 * lane_column();
#pragma unroll
      for (int j = 0; j < kHead; j += 8) {
        int const across = kDistance == 1 ? j : partner<kDistance>(j);
        if (across < j) continue;  // Its partner has rotated it.
        auto const own = convert<float>(load_pack<4>(table + 2 * j));
        auto const other = convert<float>(load_pack<4>(table + 2 * across));
#pragma unroll
        for (int head = 0; head < Width; head += kHead) {
#pragma unroll
          for (int i = 0; i < (kDistance == 1 ? 1 : 2); ++i) {
            int const k = kDistance == 1 ? 1 : i;  // The partner's place in its lane's pair.
            float &x = value(sums, head + j + i, half), &y = value(sums, head + across + k, half);
            float const new_x = x * own[2 * i] + y * own[2 * i + 1];
            float const new_y = y * other[2 * k] + x * other[2 * k + 1];
            if (is_rotated(at.column + head)) x = new_x, y = new_y;
          }
        }
      }
    }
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
