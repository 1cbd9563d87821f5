// Attention as the epilogue of the GEMM that projects its queries, keys and values.
//
// A tile of 128x192 is the Q, K and V of one head, or of two narrow ones, for a whole short
// sequence. So they never leave the multiprocessor. The GEMM's outer axis counts sequences, and its
// inner axis counts Q, K and V. Its operands come first in a call, and attention's follow.
//
// Few such tiles would leave most multiprocessors idle. A cluster then takes a head, in tiles of
// 64x64, and its keys and values go to the blocks that have its queries.
//
// A tile's inner coordinate is its sequence. With packed tokens, its outer one is its first row.
#pragma once

#include "kernels/attention/projected_epilogue.cuh"
#include "kernels/gemm/hopper.cuh"

namespace tvm_cutlass {

// A tile is as tall as its matrix, so a raster group is made of matrices, which then share B.
template <class Config>
struct SequenceScheduler : TileScheduler<Config, Config::kFusesMoments, kPanelColumns> {
  int const* packing;

  __device__ SequenceScheduler(Problem const& problem, Operand const* operands, int swizzle_size,
                               int depth)
      : SequenceScheduler::TileScheduler(padded(problem), operands, swizzle_size, depth),
        packing(problem.packing) {}

  __device__ Position corner(unsigned work) const {
    auto stacked = this->tiles;
    stacked.down = this->count / unsigned(this->tiles.tiles());
    Position const at = stacked.corner(work);
    return in_sequence(at.row / Config::kTileM, 0, at.column);
  }

  __device__ Position in_sequence(int sequence, int row, int column) const {
    return {packing ? packing[1 + sequence] : sequence, sequence, row, column};
  }

  __device__ static bool shares_rows(Problem const&, int, Position) { return false; }

 private:
  __device__ static Problem padded(Problem problem) { return problem.packing = nullptr, problem; }
};

// A cluster takes one head, and each of its blocks one tile.
template <class Config>
struct HeadScheduler : SequenceScheduler<Config> {
  static constexpr int kClusterSize = HeadCluster<Config>::kSize;

  __device__ HeadScheduler(Problem const& problem, Operand const* operands, int swizzle_size,
                           int depth)
      : SequenceScheduler<Config>(problem, operands, swizzle_size, depth) {
    this->count = this->stride;
  }

  __device__ Position corner(unsigned) const {
    int const column = blockIdx.x / kClusterSize * kPanelColumns;
    return this->in_sequence(blockIdx.z, HeadCluster<Config>::top(), column);
  }

  static cudaError_t grid_for(Problem const& problem, int, int, dim3& grid) {
    grid = dim3(problem.n / kPanelColumns * kClusterSize, 1, problem.batch);
    return problem.batch <= kMaxGridZ ? cudaSuccess : kDeclined;
  }
};

// With packed tokens, a sequence may start at any row that leaves room for the longest.
template <class Config>
struct SequenceLoader : MatrixLoader<Config, kA> {
  using SequenceLoader::MatrixLoader::MatrixLoader;

  static cudaError_t describe(OperandMaps& maps, Call call, Problem const& problem) {
    Operand tokens = call.operands[kA];
    if (call.packing) tokens.size[kOuter] = (tokens.size[kOuter] - 1) * tokens.size[kRow] + 1;
    call.operands = &tokens;
    return SequenceLoader::MatrixLoader::describe(maps, call, problem);
  }
};

// Loads a block's panels of the three matrices of weights.
template <class Config>
struct ProjectionsLoader : SharedTile<Config, kB> {
  using Cluster = HeadCluster<Config>;
  static constexpr int rows = Config::kTileN;
  static_assert(HopperTiling<Config>::kClusterSize == 1 && !Config::kTransposedB);

  TensorMap const& map;
  Position tile;

  __device__ ProjectionsLoader(OperandMaps const& maps, Problem const&, Operand const*,
                               Position tile, int)
      : map(maps.whole[kB]), tile(tile) {}

  __device__ static void prefetch_descriptions(OperandMaps const& maps, Problem const&) {
    maps.whole[kB].prefetch_description();
  }

  __device__ void load(uint8_t* to, Barrier& landed, int, int k, uint16_t) const {
#pragma unroll
    for (int panel = 0; panel < Cluster::kPanels; ++panel)
      map.load(to + panel * kPanelColumns * kTileRowBytes, landed,
               {tile.outer, Cluster::first_panel() + panel, tile.column, k});
  }

  static cudaError_t describe(OperandMaps& maps, Call const& call, Problem const&) {
    return MatrixLoader<Config, kB>::describe_box(maps.whole[kB], call.operands[kB], kPanelColumns);
  }
};

template <class Config>
struct ProjectedAttentionParts : HopperGemmParts<Config> {
  using Scheduler = std::conditional_t<HeadCluster<Config>::kSize == 1, SequenceScheduler<Config>,
                                       HeadScheduler<Config>>;
  using LoaderA = SequenceLoader<Config>;
  using LoaderB = ProjectionsLoader<Config>;
  template <class Tree, int Atoms, int Width>
  using Epilogue = AttendingEpilogue<Config, Tree, Atoms, Width>;
};

template <class Config, class Tree>
struct ProjectedAttention {
  // A kernel that only finds moments knows nothing of sequences, and needs the strides as they
  // came.
  struct Projection : Config {
    static constexpr int kScale = Config::kFusesMoments ? Config::kScale : -1;
  };

  static cudaError_t launch(Call call) {
    if constexpr (!Config::kFusesMoments) TVM_CUTLASS_TRY(launch_moments<Config>(call));
    Operands<Config::kOperands> operands(call);
    for (int i = 0; i < Config::kOperands - Config::kAttentionOperands; ++i) {
      Operand& operand = operands.all[i];
      if (operand.size[kInner] == 1) operand.stride[kInner] = 0;
      if (call.packing) operand.stride[kOuter] /= operands.all[kA].size[kRow];
    }
    call.operands = operands.all;
    return HopperGemm<Projection, Tree, ProjectedAttentionParts<Projection>>::launch(call);
  }
};

}  // namespace tvm_cutlass
