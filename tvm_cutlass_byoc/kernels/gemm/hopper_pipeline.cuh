// The stages in shared memory through which Hopper's GEMM passes tiles of A and B.
#pragma once

#include "kernels/common/tma.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/problem.cuh"

namespace tvm_cutlass {

// The sizes that follow from a config.
template <class Config>
struct HopperTiling {
  static constexpr int kElementBytes = sizeof(typename Config::A);
  static constexpr int kTileK = kTileRowBytes / kElementBytes;
  // This many warpgroups share a tile. Each issues `kAtoms` wgmma atoms, one below the other.
  static constexpr int kTileWarpgroups = Config::kPingPong ? 1 : Config::kConsumers;
  static constexpr int kAtoms = Config::kTileM / kTileWarpgroups / kAtomRows;
  static constexpr int kConsumerThreads = Config::kConsumers * kWarpgroupThreads;
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN * Config::kSplitK;
  // A block past an edge may load nothing for a peer. With two axes, that peer could then run ahead
  // and free a stage that the block's other peer still reads.
  static_assert(Config::kClusterM == 1 || Config::kClusterN == 1);
  // This many blocks load into each stage.
  static constexpr int kPeers = Config::kClusterM + Config::kClusterN - 1;
  // wgmma reads a 32-bit operand only along K. Two more warps transpose any other.
  static constexpr bool kNeedsTransposeA = Config::kTransposedA && kElementBytes == 4;
  static constexpr bool kNeedsTransposeB = Config::kTransposedB && kElementBytes == 4;
  static constexpr int kTransposers = kNeedsTransposeA || kNeedsTransposeB ? 2 : 0;
  // Two warps take the place of A's TMA where its rows are picked from a table.
  static constexpr int kGatherers =
      kIsGrouped<Config> && !std::is_void_v<typename Config::Patches> ? 2 : 0;
  static constexpr int kHelpers = kTransposers + kGatherers;
  static_assert(kTransposers == 0 || kGatherers == 0);

  using Register = std::remove_extent_t<typename Config::Atom::CRegisters>;
  using Accumulators = Register[kAtoms][Config::kTileN / 2];

  struct Stage {
    uint8_t a[Config::kTileM * kTileRowBytes], b[Config::kTileN * kTileRowBytes];
  };
  using Stages = Stage[Config::kStages];
};

template <class Config>
struct StageBarriers {
  using Tiling = HopperTiling<Config>;

  Barrier full[Config::kStages], transposed[Config::kStages], empty[Config::kStages];

  // A stage is full once both operands have landed.
  __device__ void init() {
    constexpr int kWriters = 1 + std::max(Tiling::kGatherers * 32, 1);
    constexpr int kReaders = Tiling::kTileWarpgroups * 4 * Tiling::kPeers;
    init_barriers(full, kWriters), init_barriers(empty, kReaders);
    if constexpr (Tiling::kTransposers > 0) init_barriers(transposed, Tiling::kTransposers);
  }

  __device__ Barrier& ready(int stage) { return (Tiling::kTransposers ? transposed : full)[stage]; }
};

}  // namespace tvm_cutlass
