// CUTLASS's multistage main loop (cp.async and mma.sync). It runs on every supported GPU, and
// serves Hopper too for fp64, for fp32 and for alignments that TMA does not take.
#pragma once

#include <cutlass/gemm/threadblock/default_mma.h>

#include "kernels/convolution/ampere.cuh"
#include "kernels/gemm/tiled.cuh"

namespace tvm_cutlass {

template <class Config>
struct AmpereMainLoop {
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using A = typename Config::A;
  using B = typename Config::B;
  using LayoutA = std::conditional_t<Config::kTransposedA, ColumnMajor, RowMajor>;
  using LayoutB = std::conditional_t<Config::kTransposedB, RowMajor, ColumnMajor>;
  static constexpr int kTileK = Config::kTileK, kAlignment = Config::kAlignment;
  static constexpr int kWarpsM = Config::kTileM / Config::kWarpM;
  static constexpr int kThreads = kWarpsM * (Config::kTileN / Config::kWarpN) * 32;

  using DenseMma = typename cutlass::gemm::threadblock::DefaultMma<
      A, LayoutA, kAlignment, B, LayoutB, kAlignment, typename Config::Accumulator, RowMajor,
      typename Config::Cores, cutlass::arch::Sm80,
      cutlass::gemm::GemmShape<Config::kTileM, Config::kTileN, kTileK>,
      cutlass::gemm::GemmShape<Config::kWarpM, Config::kWarpN, kTileK>,
      typename Config::Instruction, Config::kStages, typename Config::Operation>::ThreadblockMma;
  using Patches = typename Config::Patches;
  using Mma = typename OverPatches<DenseMma, Patches>::Type;
  using Shared = typename Mma::SharedStorage;

  static bool takes(Operand const* operands) {
    auto const is_whole_vectors = [](Operand const& operand, bool transposed) {
      int const axis = transposed ? kRow : kColumn;
      return operand.size[axis] % kAlignment == 0 &&
             is_aligned(operand, axis, sizeof(A), kAlignment * sizeof(A));
    };
    return operands[kA].size[kColumn] > 0 && is_whole_vectors(operands[kA], Config::kTransposedA) &&
           is_whole_vectors(operands[kB], Config::kTransposedB);
  }

  template <int Pitch>
  __device__ static void run(Operand const* operands, Position corner, int first_k, int last_k,
                             Shared& shared, typename Config::Accumulator* sums) {
    Operand const& b = operands[kB];
    Position const matrix{corner.outer, corner.inner, 0, 0};
    typename Mma::IteratorB::Params const steps_b(
        LayoutB(b.stride[Config::kTransposedB ? kColumn : kRow]));
    auto tiles_a = [&] {
      if constexpr (std::is_void_v<Patches>) {
        Operand const& a = operands[kA];
        typename Mma::IteratorA::Params const steps(
            LayoutA(a.stride[Config::kTransposedA ? kColumn : kRow]));
        return typename Mma::IteratorA(steps, row_start<A>(a, matrix), {int(a.size[kRow]), last_k},
                                       threadIdx.x, {corner.row, first_k});
      } else {
        return typename Mma::IteratorA(operands[Patches::kImage], corner, first_k, last_k);
      }
    }();
    typename Mma::IteratorB tiles_b(steps_b, row_start<B>(b, matrix), {last_k, int(b.size[kRow])},
                                    threadIdx.x, {first_k, corner.column});

    int const warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    typename Mma::FragmentC fragment;
    fragment.clear();
    Mma mma(shared, threadIdx.x, warp, lane);
    mma(ceil_div(last_k - first_k, kTileK), fragment, tiles_a, tiles_b, fragment);
    __syncthreads();

    typename Mma::Operator::IteratorC place({sums, RowMajor(Pitch)}, lane);
    place.add_tile_offset({warp % kWarpsM, warp / kWarpsM});
    place.store(fragment);
  }
};

template <class Config, class Tree>
using AmpereGemm = TiledGemm<Config, Tree, AmpereMainLoop<Config>>;

}  // namespace tvm_cutlass
