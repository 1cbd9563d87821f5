// Fills the stages of Hopper's GEMM. A loader serves one operand for one tile, by TMA.
#pragma once

#include "kernels/gemm/hopper_pipeline.cuh"

namespace tvm_cutlass {

struct OperandMaps {
  TensorMap whole[2], edge[2];  // An edge's box ends with its operand.
};

// The blocks of a cluster that share a tile of an operand each load a part of its rows.
template <class Config, GemmOperand Which>
struct SharedTile {
  static constexpr int kRows = Which == kA ? Config::kTileM : Config::kTileN;
  static constexpr int kParts = Which == kA ? Config::kClusterN : Config::kClusterM;
  static constexpr int kPartRows = kRows / kParts;
};

// Loads an operand that is stored as a matrix.
template <class Config, GemmOperand Which>
struct MatrixLoader : SharedTile<Config, Which> {
  using Tile = SharedTile<Config, Which>;
  using Tile::kRows, Tile::kParts, Tile::kPartRows;
  static constexpr int kTileK = HopperTiling<Config>::kTileK;
  static constexpr bool kIsTransposed = Which == kA ? Config::kTransposedA : Config::kTransposedB;
  // TMA takes several times as long over a row of zeros as over one that it loads, and a ragged
  // tile would end last. So the rows past an edge are left as they are: their results are dropped.
  // A group's tiles start at any row, so no one box ends with A.
  static constexpr bool kStopsAtEdge = !kIsTransposed && !(kIsGrouped<Config> && Which == kA);
  // No box may reach from one half of a tile into the other, where a tile may be halved.
  static constexpr int kBoxes = Which == kA && Config::kHalvesLastWave && kParts == 1 ? 2 : 1;
  static constexpr int kBoxRows = kIsTransposed ? kTileK / kParts : kPartRows / kBoxes;

  Position tile;
  int part, row;
  int rows;      // The rows that land in the stage, from all blocks.
  int own_rows;  // The rows from this block's first one to the edge.
  OperandMaps const& maps;
  TensorMap const& map;  // The first box loads through this map.

  __device__ MatrixLoader(OperandMaps const& maps, Problem const& problem, Operand const*,
                          Position tile, int part)
      : tile(tile),
        part(part),
        row(Which == kA ? tile.row : tile.column),
        rows(kStopsAtEdge ? min(max(size(problem) - row, 0), kRows) : kRows),
        own_rows(kStopsAtEdge ? rows - part * kPartRows : kPartRows),
        maps(maps),
        map(map_for(own_rows)) {}

  // A half is made of whole boxes, so the first keeps its map.
  __device__ void keep_rows(int most) {
    rows = min(rows, most), own_rows = rows - part * kPartRows;
  }

  // A's loader says how many steps a block makes along K, and where in B each one starts.
  __device__ static int depth(Problem const& problem) {
    return ceil_div(unsigned(problem.k), kTileK * Config::kSplitK);
  }
  __device__ static int k_of(int step) { return step * kTileK; }

  __device__ static void prefetch_descriptions(OperandMaps const& maps, Problem const& problem) {
    maps.whole[Which].prefetch_description();
    if (kStopsAtEdge && size(problem) % kBoxRows) maps.edge[Which].prefetch_description();
  }

  __device__ void load(uint8_t* to, Barrier& landed, int, int k, uint16_t peers) const {
    if constexpr (kIsTransposed) {
      // An operand that lies along M or N comes in square panels.
      int const skipped = part * (kTileK / kParts);
#pragma unroll
      for (int panel = 0; panel < kRows; panel += kTileK) {
        map.load(to + (panel + skipped) * kTileRowBytes, landed,
                 {tile.outer, tile.inner, k + skipped, row + panel}, peers);
      }
    } else if (own_rows > 0) {
      int const skipped = part * kPartRows;
      map.load(to + skipped * kTileRowBytes, landed, {tile.outer, tile.inner, row + skipped, k},
               peers);
      if (kBoxes > 1 && own_rows > kBoxRows) {
        map_for(own_rows - kBoxRows)
            .load(to + kBoxRows * kTileRowBytes, landed,
                  {tile.outer, tile.inner, row + kBoxRows, k}, peers);
      }
    }
  }

  static cudaError_t describe(OperandMaps& maps, Call const& call, Problem const&) {
    Operand const& operand = call.operands[Which];
    if (int const left = operand.size[kRow] % kBoxRows; kStopsAtEdge && left > 0)
      TVM_CUTLASS_TRY(describe_box(maps.edge[Which], operand, left));
    return describe_box(maps.whole[Which], operand, kBoxRows);
  }

  static cudaError_t describe_box(TensorMap& map, Operand const& operand, int rows) {
    constexpr int kBytes = HopperTiling<Config>::kElementBytes;
    return map.describe(operand, kBytes, kIsTransposed ? kRow : kColumn, kTileRowBytes, rows,
                        kBytes == sizeof(float));
  }

 private:
  __device__ TensorMap const& map_for(int rows) const {
    return kStopsAtEdge && rows < kBoxRows ? maps.edge[Which] : maps.whole[Which];
  }

  __device__ static int size(Problem const& problem) { return Which == kA ? problem.m : problem.n; }
};

// A warp transposes 32x32 words in place. Under the swizzle, no two lanes meet in a bank.
__device__ inline void transpose_panel(uint8_t* panel) {
  int const lane = threadIdx.x % 32;
  auto const at = [panel](int row, int word) {
    return reinterpret_cast<uint32_t*>(panel + (word * 4 ^ row % 8 * 16) + row * kTileRowBytes);
  };
  Pack<uint32_t, 4> column[8];
#pragma unroll
  for (int row = 0; row < 32; ++row) column[row / 4][row % 4] = *at(row, lane);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) store_pack(at(lane, i * 4), column[i]);
}

// One of the warps that turn the 32-bit operands of each stage to lie along K.
template <class Config, class Scheduler>
__device__ void transpose_stages(typename HopperTiling<Config>::Stages& stages,
                                 StageBarriers<Config>& barriers, Scheduler const& scheduler,
                                 int transposer) {
  using Tiling = HopperTiling<Config>;
  constexpr int kFirst = Tiling::kNeedsTransposeA ? 0 : Config::kTileM;
  constexpr int kEnd = Config::kTileM + (Tiling::kNeedsTransposeB ? Config::kTileN : 0);
  PipelineState<Config::kStages> state;
  for (unsigned work = scheduler.first; work < scheduler.count; work += scheduler.stride) {
    for (int step = 0; step < scheduler.depth; ++step, state.advance()) {
      auto* const rows = reinterpret_cast<uint8_t*>(&stages[state.stage]);
      barriers.full[state.stage].wait(state.phase);
#pragma unroll 1
      for (int row = kFirst + transposer * 32; row < kEnd; row += Tiling::kTransposers * 32)
        transpose_panel(rows + row * kTileRowBytes);
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
      if (threadIdx.x % 32 == 0) barriers.transposed[state.stage].arrive();
    }
  }
}

}  // namespace tvm_cutlass
