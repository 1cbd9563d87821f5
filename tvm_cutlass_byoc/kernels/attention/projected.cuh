// Attention as the epilogue of the GEMM that projects its queries, keys and values.
//
// A tile of 128x192 is the Q, K and V of one head, or of two narrow ones, for a whole short
// sequence. So they never leave the multiprocessor. The GEMM's outer axis counts sequences, and its
// inner axis counts Q, K and V. Its operands come first in a call, and attention's follow.
//
// A tile's inner coordinate is its sequence. With packed tokens, its outer one is its first row.
#pragma once

#include "kernels/attention/mask.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/wgmma.cuh"
#include "kernels/gemm/hopper.cuh"

namespace tvm_cutlass {

constexpr int kProjections = 3;

// A tile is as tall as its matrix, so a raster group is made of matrices, which then share B.
template <class Config>
struct SequenceScheduler
    : TileScheduler<Config, Config::kFusesMoments, Config::kTileN / kProjections> {
  int const* packing;

  __device__ SequenceScheduler(Problem const& problem, Operand const* operands, int swizzle_size,
                               int depth)
      : SequenceScheduler::TileScheduler(padded(problem), operands, swizzle_size, depth),
        packing(problem.packing) {}

  __device__ Position corner(unsigned work) const {
    auto stacked = this->tiles;
    stacked.down = this->count / unsigned(this->tiles.tiles());
    Position const at = stacked.corner(work);
    int const sequence = at.row / Config::kTileM;
    return {packing ? packing[1 + sequence] : sequence, sequence, 0, at.column};
  }

  __device__ static bool shares_rows(Problem const&, int, Position) { return false; }

 private:
  __device__ static Problem padded(Problem problem) { return problem.packing = nullptr, problem; }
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

// Loads a panel of each of the three matrices of weights.
template <class Config>
struct ProjectionsLoader : SharedTile<Config, kB> {
  static constexpr int kPanelRows = Config::kTileN / kProjections, rows = Config::kTileN;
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
    for (int panel = 0; panel < kProjections; ++panel)
      map.load(to + panel * kPanelRows * kTileRowBytes, landed,
               {tile.outer, panel, tile.column, k});
  }

  static cudaError_t describe(OperandMaps& maps, Call const& call, Problem const&) {
    return MatrixLoader<Config, kB>::describe_box(maps.whole[kB], call.operands[kB], kPanelRows);
  }
};

template <class Config, class Tree, int Atoms, int Width>
struct AttendingEpilogue : HopperTree<Config, Tree, Atoms, Width, kProjections, true> {
  using Base = HopperTree<Config, Tree, Atoms, Width, kProjections, true>;
  using T = typename Config::Element;

  struct AttentionConfig : Config {
    static constexpr int kOperands = Config::kAttentionOperands;
  };
  using Block = MaskedBlock<AttentionConfig>;
  using Products = WgmmaProducts<AttentionConfig>;
  static constexpr int kOutput = AttentionConfig::kOperands - 1;
  static constexpr int kKeys = Config::kKeys, kHead = Config::kHead, kThreads = kKeys * 2;
  static constexpr int kColumns = Width / kProjections, kHeads = kColumns / kHead;
  static constexpr bool kNeedsRegisters = true;
  static_assert(kHeads * kKeys <= kThreads);
  static_assert(Atoms == 1 && Config::kTileM == kKeys && Config::kQueries == kKeys);

  struct Staging {
    Tile<T, kKeys, kColumns> tiles[3];  // The queries make way for the output.
    float key_bias[kHeads * kKeys];
  };

  struct Params {
    Operands<Config::kOperands - AttentionConfig::kOperands> operands;
    AttentionParams<AttentionConfig> attention;

    explicit Params(Call const& call) : operands(call), attention(attention_part(call)) {}

    cudaError_t describe() const {
      Operand const& output = attention.operands.all[kOutput];
      bool const has_whole_tiles =
          kHeads == 1 || (attention.heads % kHeads == 0 && output.stride[kInner] == kHead);
      bool const fits =
          output.size[kRow] <= kKeys && has_whole_tiles && attention.is_output_aligned();
      return fits && Base::Evaluate::allows(operands.all, 2) ? cudaSuccess : kDeclined;
    }

    __device__ void prefetch_descriptions() const {}

    static Call attention_part(Call call) {
      call.operands += Config::kOperands - AttentionConfig::kOperands;
      call.scalar = Config::kScoreScale;
      return call;
    }
  };

  AttentionParams<AttentionConfig> const& attention;
  Staging& staging;
  float own_bias = 0;  // The threads take a key each, head after head.

  __device__ AttendingEpilogue(Params const& params, Staging& staging, int, Barrier&, int m, int n)
      : Base{params.operands.all, m, n}, attention(params.attention), staging(staging) {}

  __device__ auto load_vectors(Position at) {
    this->m = attention.operands.all[kQuery].size[kRow];
    auto const vectors = Base::load_vectors(at);
    auto const block = block_at(at, threadIdx.x / kKeys % kHeads);
    own_bias = Block::key_bias(block, threadIdx.x % kKeys);
    this->m = block.queries;  // The rows after a packed sequence are the next one's.
    return vectors;
  }

  __device__ void request_source(Position) const {}

  template <class Sums, class Vectors>
  __device__ void finish(Sums const& sums, Vectors const& vectors, Position at) {
    sync_consumers();  // The other warpgroup may still be reading the previous head.
    stage(sums[0], vectors, at.row);
    if (threadIdx.x < kHeads * kKeys) staging.key_bias[threadIdx.x] = own_bias;
    cutlass::arch::fence_view_async_shared();
    sync_consumers();

#pragma unroll 1
    for (int head = 0; head < kHeads; ++head) attend(at, head);
    staging.tiles[kQuery].template store_own_rows<kColumns>(block_at(at, 0).output(), this->m,
                                                            [] {});
  }

  __device__ void drain() const {}

 private:
  __device__ static void sync_consumers() { cutlass::arch::NamedBarrier::sync(kThreads, 0); }

  __device__ QueryBlock<AttentionConfig> block_at(Position at, int head) const {
    return {attention, at.inner * attention.heads + at.column / kHead + head, 0};
  }

  __device__ void attend(Position at, int head) {
    auto& [queries, keys, values] = staging.tiles;
    Block const block(block_at(at, head));
    typename Products::Scores scores;
    typename Products::Weights weights;
    Softmax<kKeys, kHead> softmax;
    Products::start_qk(scores, queries, at.row / kAtomRows * kAtomRows, keys, head * kHead);
    finish_products(scores);
    block.apply(scores, 0, staging.key_bias + head * kKeys);
    softmax.weigh(scores);
    Products::round(weights, scores);
    Products::start_pv(softmax.sums, weights, values, head * kHead);
    finish_products(weights, softmax.sums);
    softmax.template write<kHead>(queries, head * kHead);
  }

  // Rows past the sequence hold anything, even NaN, which a weight of zero would not cancel.
  template <class Registers, class Vectors>
  __device__ void stage(Registers const& sums, Vectors const& vectors, int first_row) const {
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
      int const column = i / 2 * 8, row = first_row + lane_row(i % 2);
      auto const results = this->apply(sums, vectors, 0, column, i % 2, [](auto) {});
      auto const pair = convert<T>(get<0>(results));
      store_pack(staging.tiles[column / kColumns].at(row, column % kColumns + lane_column()),
                 bit_cast<Pack<T, 2>>(row < this->m ? bit_cast<uint32_t>(pair) : 0u));
    }
  }
};

template <class Config>
struct ProjectedAttentionParts : HopperGemmParts<Config> {
  using Scheduler = SequenceScheduler<Config>;
  using LoaderA = SequenceLoader<Config>;
  using LoaderB = ProjectionsLoader<Config>;
  template <class Tree, int Atoms, int Width>
  using Epilogue = AttendingEpilogue<Config, Tree, Atoms, Width>;
};

template <class Config, class Tree>
struct ProjectedAttention {
  static cudaError_t launch(Call call) {
    Operands<Config::kOperands> operands(call);
    for (int i = 0; i < Config::kOperands - Config::kAttentionOperands; ++i) {
      Operand& operand = operands.all[i];
      if (operand.size[kInner] == 1) operand.stride[kInner] = 0;
      if (call.packing) operand.stride[kOuter] /= operands.all[kA].size[kRow];
    }
    call.operands = operands.all;
    return HopperGemm<Config, Tree, ProjectedAttentionParts<Config>>::launch(call);
  }
};

}  // namespace tvm_cutlass
