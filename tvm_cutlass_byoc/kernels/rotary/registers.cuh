// Rotary positions on the accumulators of the GEMM that projects Q, K and V.
//
// A warp holds whole heads. A column and its partner are then in the same lane's registers, and the
// four lanes of a row hold all that a head's norm needs.
#pragma once

#include "kernels/common/row_sums.cuh"
#include "kernels/rotary/rotary.cuh"

namespace tvm_cutlass {

// The warp has `Width` columns of 16 rows. A lane holds `Run` neighbours of every `4 * Run`.
template <class Config, class T, int Width, int Run>
struct RegisterRotation {
  static constexpr int kHead = Config::kHead, kDistance = Config::kDistance, kStrip = 4 * Run;
  static_assert(Width % kHead == 0 && kHead % kStrip == 0 && Run % 2 == 0);
  static_assert(kDistance == 1 || kDistance % kStrip == 0);

  Operand const* operands;
  int m;

  template <class Accumulator>
  __device__ void apply(Accumulator& sums, Position at) const {
    if (at.column >= Config::kRotatedColumns) return;
    if constexpr (Config::kGain >= 0) normalize(sums, at.column);
    rotate(sums, at);
  }

  // The register of `column`, where that counts this lane's own run in each strip. With K split,
  // the accumulator may be wider than `Width`, and its first columns hold the totals.
  template <class Accumulator>
  __device__ static float& value(Accumulator& sums, int column, int half) {
    int const own = column / kStrip * Run + column % Run;
    return sums[own / 2 * 4 + half * 2 + own % 2];
  }

 private:
  __device__ static int lane_run() { return threadIdx.x % 4 * Run; }

  // Whether the head at this column is rotated. The warp's first head is known to be. Only single
  // values depend on this, since a branch would keep the table's loads from flying together.
  __device__ static bool is_rotated(int column) {
    return Config::kRotatedColumns % Width == 0 || column < Config::kRotatedColumns;
  }

  template <class Accumulator>
  __device__ void normalize(Accumulator& sums, int first_column) const {
    T const* gains = static_cast<T const*>(operands[Config::kGain].data) + lane_run();
#pragma unroll
    for (int head = 0; head < Width; head += kHead) {
      bool const is_wanted = is_rotated(first_column + head);
      float scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        RowSums row;
#pragma unroll
        for (int i = 0; i < kHead / 4; i += 2) {
          int const j = head + i / Run * kStrip + i % Run;
          row.add(Pack<float, 2>{value(sums, j, half), value(sums, j + 1, half)});
        }
        row.reduce<4>();
        scales[half] = rsqrtf(row.squares / kHead + float(Config::kHeadEpsilon));
      }
#pragma unroll
      for (int j = head; j < head + kHead; j += kStrip) {
        auto const gain =
            convert<float>(load_pack<Run>(gains + (is_wanted ? first_column : -head) + j));
#pragma unroll
        for (int i = 0; i < 2 * Run; ++i) {
          if (is_wanted) value(sums, j + i % Run, i / Run) *= scales[i / Run] * gain[i % Run];
        }
      }
    }
  }

  // Each entry of the table is loaded once, for all the heads of the warp.
  template <class Accumulator>
  __device__ void rotate(Accumulator& sums, Position at) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Position const row{0, 0, min(at.row + lane_row(half), m - 1), 0};
      T const* table = row_start<T>(operands[Config::kTable], row) + 2 * lane_run();
#pragma unroll
      for (int j = 0; j < kHead; j += kStrip) {
        int const across = kDistance == 1 ? j : partner<kDistance>(j);
        if (across < j) continue;  // Its partner has rotated it.
        auto const own = convert<float>(load_pack<2 * Run>(table + 2 * j));
        auto const other = convert<float>(load_pack<2 * Run>(table + 2 * across));
#pragma unroll
        for (int head = 0; head < Width; head += kHead) {
#pragma unroll
          for (int i = 0; i < Run; i += kDistance == 1 ? 2 : 1) {
            int const k = kDistance == 1 ? i + 1 : i;  // The partner's place in its lane's run.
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

}  // namespace tvm_cutlass
