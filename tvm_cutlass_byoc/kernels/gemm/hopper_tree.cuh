// Runs an epilogue's tree on accumulators as wgmma leaves them. A warp has 16 rows of every atom.
#pragma once

#include "kernels/gemm/problem.cuh"

namespace tvm_cutlass {

// A tile is `Width` columns wide. With several `Panels`, those are 64 columns each, which lie side
// by side along the inner axis.
template <class Config, class Tree, int Atoms, int Width, int Panels, bool IsAligned>
struct HopperTree {
  using Evaluate = Evaluator<Tree>;
  static_assert(Panels == 1 || Width == Panels * 64);

  Operand const* operands;
  int m, n;
  int lane = threadIdx.x % 32;

  // Two neighbouring columns. Past the edge it reads other elements, whose results are dropped.
  template <class Source>
  __device__ auto load_pair(Source, Position at) const {
    at.row = min(at.row, m - 1);
    if constexpr (IsAligned) {
      at.column = min(at.column, n - 2);
      return Source::template load<2>(operands, at);
    } else {
      auto const one = [&](int column) {
        return Source::template load<1>(operands,
                                        {at.outer, at.inner, at.row, min(column, n - 1)})[0];
      };
      return Pack<typename Source::Element, 2>{one(at.column), one(at.column + 1)};
    }
  }

  // Vectors are read before the main loop, which hides their latency. Each lane holds two of every
  // 64 columns, and the two rows of each atom that it computes.
  __device__ auto load_vectors(Position at) const {
    return Evaluate::map_sources([&](auto source) {
      using Source = decltype(source);
      using Pair = Pack<typename Source::Element, 2>;
      if constexpr (Source::kKind == Kind::kPerColumn) {
        Array<Pair, ceil_div(Width, 64)> pairs;
#pragma unroll
        for (int i = 0; i < ceil_div(Width, 64); ++i) {
          Position const panel =
              Panels > 1 ? Position{at.outer, i, at.row, at.column} : moved(at, 0, i * 64);
          pairs.values[i] = load_pair(source, moved(panel, 0, lane * 2));
        }
        return pairs;
      } else if constexpr (Source::kKind == Kind::kPerRow) {
        Array<Pair, Atoms * 2> pairs;
#pragma unroll
        for (int i = 0; i < Atoms * 2; ++i)
          pairs.values[i] = load_pair(source, moved(at, i / 2 * 64 + lane_row(i % 2), 0));
        return pairs;
      } else {
        return 0;
      }
    });
  }

  // The results for this lane's pair among 8 columns, in its upper or lower row. `load_matrix`
  // gives the pair of a source that is no vector.
  template <class Registers, class Vectors, class Load>
  __device__ auto apply(Registers const& sums, Vectors const& vectors, int atom, int column,
                        int half, Load load_matrix) const {
    using Accumulator = typename Config::Accumulator;
    auto const loaded = Evaluate::map_sources(
        [&](auto source, auto const& vector) {
          using Source = decltype(source);
          if constexpr (Source::kKind == Kind::kPerColumn) {
            return from_lane(vector.values[column / 64], column % 64 / 2 + lane % 4);
          } else if constexpr (Source::kKind == Kind::kPerRow) {
            return vector.values[atom * 2 + half];
          } else {
            return load_matrix(source);
          }
        },
        vectors);
    auto const sum = [&](int column, int i) {
      return Accumulator(sums[column / 2 + half * 2 + i]);
    };
    if constexpr (Config::kPaired) {
      auto const both = [&](int i) {
        return Paired<Accumulator>{sum(2 * column, i), sum(2 * column + kPairedRun, i)};
      };
      return Evaluate::apply(Pack<Paired<Accumulator>, 2>{both(0), both(1)}, loaded);
    } else {
      return Evaluate::apply(Pack<Accumulator, 2>{sum(column, 0), sum(column, 1)}, loaded);
    }
  }

 private:
  template <class T, int N>
  struct Array {
    T values[N];
  };
};

}  // namespace tvm_cutlass
