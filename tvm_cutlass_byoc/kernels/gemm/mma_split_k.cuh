// Split-K with no cluster and no second kernel. Each block leaves its sums in the workspace, and
// the last to arrive adds them up in a fixed order. No block waits for another.
#pragma once

#include "kernels/common/row_sums.cuh"
#include "kernels/gemm/mma_pipeline.cuh"

namespace tvm_cutlass {

template <class Config>
struct WorkspaceSplitK {
  using Tiling = MmaTiling<Config>;
  using Quad = Pack<typename Config::Accumulator, 4>;
  using Counter = unsigned long long;
  static constexpr int kSplitK = Config::kSplitK, kThreads = Tiling::kThreads;
  static constexpr int kQuads = sizeof(typename Tiling::Accumulators) / sizeof(Quad);
  // A workspace holds whatever tensor was there before, so arrivals count up from this value, and
  // the last one clears it. Its halves are NaNs that no instruction gives, in fp16 and in fp32.
  static constexpr Counter kNoArrivals = 0xffa5'7dc3'7f96'fd00;

  struct alignas(16) Slot {
    Quad sums[kSplitK][kQuads][kThreads];
    float2 moments[kSplitK][kThreads];
    Counter arrivals, padding[15];  // The next slot starts on a line of the cache.
  };

  Slot& slot;
  int rank;

  // Every block calls this after the previous kernel has ended, and before `reduce`.
  __device__ void open() const {
    if (threadIdx.x > 0) return;
    Counter const seen = __ldcg(&slot.arrivals);
    if (seen - kNoArrivals >= kSplitK) atomicCAS(&slot.arrivals, seen, kNoArrivals);
  }

  // True in the block that now holds the totals.
  __device__ bool reduce(typename Tiling::Accumulators& sums, RowSums& row) const {
    constexpr int kAnAtom = Config::kWarpN / 2;
    auto const own = [&](int i) -> auto& { return sums[i / kAnAtom][i % kAnAtom]; };
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      store_pack(slot.sums[rank][i][threadIdx.x].values,
                 Quad{own(4 * i), own(4 * i + 1), own(4 * i + 2), own(4 * i + 3)});
    }
    if constexpr (Config::kFusesMoments) slot.moments[rank][threadIdx.x] = {row.sum, row.squares};
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && arrives_last())) return false;

    row = {};
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) own(i) = 0;
#pragma unroll(kQuads > 8 ? 1 : 32 / kQuads)
    for (int from = 0; from < kSplitK; ++from) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        auto const* words = reinterpret_cast<uint4 const*>(&slot.sums[from][i][threadIdx.x]);
        Quad const part = bit_cast<Quad>(__ldcg(words));
#pragma unroll
        for (int j = 0; j < 4; ++j) own(4 * i + j) += part[j];
      }
      if constexpr (Config::kFusesMoments) {
        float2 const part = __ldcg(&slot.moments[from][threadIdx.x]);
        row.sum += part.x, row.squares += part.y;
      }
    }
    return true;
  }

 private:
  __device__ bool arrives_last() const {
    Counter before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                 : "=l"(before)
                 : "l"(&slot.arrivals)
                 : "memory");
    if (before != kNoArrivals + kSplitK - 1) return false;
    slot.arrivals = 0;
    return true;
  }
};

}  // namespace tvm_cutlass
