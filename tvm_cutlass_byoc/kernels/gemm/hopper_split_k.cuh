// Split-K within a cluster: its blocks add up their partial sums through shared memory.
#pragma once

#include "kernels/gemm/hopper_pipeline.cuh"

namespace tvm_cutlass {

template <class Config>
struct ClusterSplitK {
  using Tiling = HopperTiling<Config>;
  using Register = typename Tiling::Register;
  using Quad = Pack<Register, 4>;  // A thread's share of 8 columns.
  static constexpr int kSplitK = Config::kSplitK, kConsumerThreads = Tiling::kConsumerThreads;
  // A block finishes this many columns, and one thread this many quads.
  static constexpr int kWidth = Config::kTileN / kSplitK, kQuads = Tiling::kAtoms * kWidth / 8;
  using Partials = Quad[kSplitK > 1 ? (kSplitK - 1) * kQuads * kConsumerThreads : 1];

  // Each block sends every other its columns, and adds what it gets to its own, in a fixed order.
  // The totals take the place of the first columns.
  template <class Scheduler>
  __device__ static void reduce(typename Tiling::Accumulators& sums, Partials& partials,
                                Barrier& landed, Scheduler const& scheduler) {
    auto const quad = [&](int rank, int i) {
      return &sums[i / (kWidth / 8)][rank * (kWidth / 2) + i % (kWidth / 8) * 4];
    };
    auto const slot = [&](int sender, int i) {
      return &partials[(sender * kQuads + i) * kConsumerThreads + threadIdx.x];
    };
#pragma unroll
    for (int to = 0; to < kSplitK; ++to) {
      if (to == scheduler.k_rank) continue;
      int const rank = scheduler.rank(scheduler.m_rank, scheduler.n_rank, to);
      uint32_t const start = in_block(slot(scheduler.k_rank - (scheduler.k_rank > to), 0), rank);
      uint32_t const barrier = in_block(&landed, rank);
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        send_16_bytes(start + i * kConsumerThreads * 16, quad(to, i), barrier);
    }
#pragma unroll
    for (int i = kQuads * 4; i < kSplitK * kQuads * 4; ++i) {
      // Given a plain choice, the compiler would index the sums at run time, in local memory.
      uint32_t own = bit_cast<uint32_t>(quad(0, i / 4 % kQuads)[i % 4]);
      asm("slct.b32.s32 %0, %1, %0, %2;"
          : "+r"(own)
          : "r"(bit_cast<uint32_t>(quad(i / 4 / kQuads, i / 4 % kQuads)[i % 4])),
            "r"(scheduler.k_rank - i / 4 / kQuads));
      quad(0, i / 4 % kQuads)[i % 4] = bit_cast<Register>(own);
    }
    landed.wait(0);
#pragma unroll
    for (int i = 0; i < (kSplitK - 1) * kQuads; ++i) {
      Quad const part = load_pack<4>(slot(i / kQuads, i % kQuads)->values);
#pragma unroll
      for (int j = 0; j < 4; ++j) quad(0, i % kQuads)[j] += part[j];
    }
  }
};

}  // namespace tvm_cutlass
