// Attention's two products on wgmma.
#pragma once

#include "kernels/attention/attention.cuh"
#include "kernels/common/wgmma.cuh"

namespace tvm_cutlass {

template <class Config>
struct OldProducts {
  using T = typename Config::Element;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kOutputColumns = ceil_div(Config::kValueHead, 64) * 64;

  // wgmma reads shared memory by another path than the one that cp.async wrote it by.
  __device__ static void publish_tiles() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  template <class Queries, class Keys>
  __device__ static void score(float (&scores)[kKeys / 2], Queries& queries, Keys& keys) {
    int const group = __shfl_sync(~0u, threadIdx.x / kWarpgroupThreads, 0);
    uint64_t const q = tile_descriptor(queries.bytes + group * kAtomRows * kTileRowBytes);
    uint64_t const k = tile_descriptor(keys.bytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < ceil_div(Config::kHead, 16); ++step) {
      wgmma<typename Config::ScoreAtom>(
          scores, step > 0, q + descriptor_step(step / 4 * Queries::kPanelBytes + step % 4 * 32),
          k + descriptor_step(step / 4 * Keys::kPanelBytes + step % 4 * 32));
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(scores);
  }

  template <class Values>
  __device__ static void blend(float (&output)[kOutputColumns / 2],
                               float const (&weights)[kKeys / 2], Values& values) {
    uint32_t p[kKeys / 4];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) p[i] = pack_pair<T>(weights + 2 * i);
    uint64_t const v = tile_descriptor(values.bytes);
    pin(p), pin(output);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int panel = 0; panel < kOutputColumns / 64; ++panel) {
        wgmma<typename Config::BlendAtom>(
            output + panel * 32, true, p[4 * step], p[4 * step + 1], p[4 * step + 2],
            p[4 * step + 3],
            v + descriptor_step(panel * Values::kPanelBytes + step * 16 * kTileRowBytes));
      }
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(p), pin(output);
  }
};

template <class Config>
using OldAttention = Attention<Config, OldProducts<Config>>;

}  // namespace tvm_cutlass
