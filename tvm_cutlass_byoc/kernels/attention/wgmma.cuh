// Attention's two products on wgmma, for a warpgroup's 64 queries. Each is started here, and
// awaited by `finish_products`.
#pragma once

#include "kernels/attention/tile.cuh"
#include "kernels/common/wgmma.cuh"

namespace tvm_cutlass {

template <class Config>
struct WgmmaProducts {
  using T = typename Config::Element;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kOutputColumns = 2 * std::extent_v<typename Config::PvAtom::CRegisters>;
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 4];  // Rounded, as the A operand of the second product.
  using Sums = float[kOutputColumns / 2];

  // Where the tiles hold several narrow heads, this one starts at `column`.
  template <class Queries, class Keys>
  __device__ static void start_qk(Scores& scores, Queries& queries, int first_query, Keys& keys,
                                  int column = 0) {
    int const skipped = column * sizeof(T);
    uint64_t const q = tile_descriptor(queries.bytes + first_query * kTileRowBytes + skipped);
    uint64_t const k = tile_descriptor(keys.bytes + skipped);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < ceil_div(Config::kHead, 16); ++step) {
      wgmma<typename Config::QkAtom>(
          scores, step > 0, q + descriptor_step(step / 4 * Queries::kPanelBytes + step % 4 * 32),
          k + descriptor_step(step / 4 * Keys::kPanelBytes + step % 4 * 32));
    }
    cute::warpgroup_commit_batch();
  }

  __device__ static void round(Weights& weights, Scores const& scores) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights[i] = pack_pair<T>(scores + 2 * i);
  }

  template <class Values>
  __device__ static void start_pv(Sums& sums, Weights& p, Values& values, int column = 0) {
    uint64_t const v = tile_descriptor(values.bytes + column * sizeof(T), Values::kPanelBytes);
    fence_registers(p), fence_registers(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<typename Config::PvAtom>(sums, true, p[4 * step], p[4 * step + 1], p[4 * step + 2],
                                     p[4 * step + 3],
                                     v + descriptor_step(step * 16 * kTileRowBytes));
    }
    cute::warpgroup_commit_batch();
  }
};

// Waits for all but the `Pending` latest products. `registers` are those that the others used.
template <int Pending = 0, class... Registers>
__device__ void finish_products(Registers&... registers) {
  cute::warpgroup_wait<Pending>();
  (fence_registers(registers), ...);
}

}  // namespace tvm_cutlass
