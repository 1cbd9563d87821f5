// The epilogue of the mma.sync GEMM, run by each warp from its registers.
//
// B's loader has given each lane runs of neighbouring results, so tensors move up to 16 bytes at a
// time with no pass through shared memory. The runs of four lanes make a strip of the warp's tile.
#pragma once

#include <cuda/std/array>

#include "kernels/gemm/mma_moments.cuh"

namespace tvm_cutlass {

template <class Config, class Tree>
struct MmaEpilogue {
  using Tiling = MmaTiling<Config>;
  using Evaluate = Evaluator<Tree>;
  using Accumulator = typename Config::Accumulator;
  static constexpr int kRun = Config::kRun, kPerResult = kColumnsPerResult<Config>;
  static constexpr int kWidth = Config::kWarpN / kPerResult, kStrips = kWidth / (4 * kRun);
  static constexpr int kRows = 2 * Tiling::kAtoms;  // A lane holds this many rows.
  static_assert(kStrips * 4 * kRun == kWidth);

  Operand const* operands;
  SharedMoments<Config> const& moments;
  Position corner;  // The warp's, in the result.
  int m, n;

  static bool takes(Operand const* operands) {
    return operands[kB].size[kRow] / kPerResult % kRun == 0 && Evaluate::allows(operands, kRun);
  }

  __device__ MmaEpilogue(Operand const* operands, SharedMoments<Config> const& moments,
                         Position tile, int m, int n)
      : operands(operands), moments(moments), m(m), n(n / kPerResult) {
    corner = moved(tile, Tiling::warp_row(), Tiling::warp_column());
    corner.column = unsigned(corner.column) / kPerResult;
  }

  // A strip's sources are all read before any result is written, so that their loads fly together.
  // Past an edge these are other elements, whose results are dropped.
  __device__ auto load(int strip) const {
    auto const at_row = [&](int row) {
      Position at = position(row, strip);
      at.row = min(at.row, m - 1), at.column = min(at.column, n - kRun);
      return Evaluate::map_sources([&](auto source) {
        using Source = decltype(source);
        if constexpr (kIsMoment<Source>) {
          return 0;
        } else {
          return Source::template load<kRun>(operands, at);
        }
      });
    };
    cuda::std::array<decltype(at_row(0)), kRows> loaded;
#pragma unroll
    for (int row = 0; row < kRows; ++row) loaded[row] = at_row(row);
    return loaded;
  }

  // `first` is `load(0)`.
  template <class Loaded>
  __device__ void finish(typename Tiling::Accumulators& sums, Loaded const& first) const {
    evaluate(sums, first,
             [&](int row, int strip, auto const& results) { store(row, strip, results); });
  }

 protected:
  // Calls `take(row, strip, results)` for each of this lane's runs.
  template <class Loaded, class Take>
  __device__ void evaluate(typename Tiling::Accumulators const& sums, Loaded const& first,
                           Take take) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Loaded const loaded = strip == 0 ? first : load(strip);
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        take(row, strip,
             Evaluate::apply(anchors(sums, row, strip), with_moments(loaded[row], row)));
    }
  }

  template <class Results>
  __device__ void store(int row, int strip, Results const& results) const {
    if (Position const at = position(row, strip); at.row < m && at.column < n)
      Evaluate::store(operands, at, results);
  }

  __device__ static auto anchors(typename Tiling::Accumulators const& sums, int row, int strip) {
    Pack<std::conditional_t<Config::kPaired, Paired<Accumulator>, Accumulator>, kRun> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      int const value = strip * kRun + i;
      auto const* sum = &sums[row / 2][value / 2 * kPerResult * 4 + row % 2 * 2 + value % 2];
      if constexpr (Config::kPaired) {
        run[i] = {sum[0], sum[4]};
      } else {
        run[i] = *sum;
      }
    }
    return run;
  }

 private:
  template <class Source>
  static constexpr bool kIsMoment = Config::kFusesMoments && (Source::kNumber == Config::kScale ||
                                                              Source::kNumber == Config::kMean);

  __device__ Position position(int row, int strip) const {
    return moved(corner, lane_row(row), (strip * 4 + threadIdx.x % 4) * kRun);
  }

  template <class Sources>
  __device__ auto with_moments(Sources const& loaded, int row) const {
    auto const replace = [&](auto source, auto const& values) {
      using Source = decltype(source);
      if constexpr (kIsMoment<Source>) {
        float const* rows = Source::kNumber == Config::kScale ? moments.scale : moments.mean;
        Pack<float, kRun> run;
#pragma unroll
        for (float& value : run.values) value = rows[Tiling::warp_row() + lane_row(row)];
        return run;
      } else {
        return values;
      }
    };
    return Evaluate::map_sources(replace, loaded);
  }
};

}  // namespace tvm_cutlass
