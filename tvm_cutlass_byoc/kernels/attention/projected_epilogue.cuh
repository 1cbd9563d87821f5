// The epilogue of projected.cuh: it puts a head's Q, K and V in shared memory, and attends there.
#pragma once

#include "kernels/attention/mask.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/wgmma.cuh"
#include "kernels/common/tma.cuh"
#include "kernels/gemm/hopper_tree.cuh"

namespace tvm_cutlass {

constexpr int kProjections = 3, kPanelColumns = 64;

// The blocks that compute one head. A lone block has all three panels, and every row of them.
template <class Config>
struct HeadCluster {
  static constexpr int kPanels = Config::kTileN / kPanelColumns;
  static constexpr int kAcross = kProjections / kPanels, kDown = Config::kKeys / Config::kTileM;
  static constexpr int kSize = kAcross * kDown;

  __device__ static int first_panel() { return blockIdx.x % kAcross; }
  __device__ static int row_block() { return blockIdx.x / kAcross % kDown; }
  __device__ static int top() { return row_block() * Config::kTileM; }
};

template <class Config, class Tree, int Atoms, int Width>
struct AttendingEpilogue : HopperTree<Config, Tree, Atoms, Width, Width / kPanelColumns, true> {
  using Base = HopperTree<Config, Tree, Atoms, Width, Width / kPanelColumns, true>;
  using Cluster = HeadCluster<Config>;
  using T = typename Config::Element;

  struct AttentionConfig : Config {
    static constexpr int kOperands = Config::kAttentionOperands;
  };
  using Block = MaskedBlock<AttentionConfig>;
  using Products = WgmmaProducts<AttentionConfig>;
  static constexpr int kOutput = AttentionConfig::kOperands - 1;
  static constexpr int kKeys = Config::kKeys, kHead = Config::kHead, kThreads = Config::kTileM * 2;
  static constexpr int kHeads = kPanelColumns / kHead;
  static constexpr int kOwnBiases = ceil_div(kHeads * kKeys, kThreads);
  static constexpr int kWarpBytes = kWarpRows * kTileRowBytes;
  static constexpr bool kNeedsRegisters = Cluster::kSize == 1;
  static_assert(Atoms == 1 && Config::kQueries == Config::kTileM);

  struct Staging {
    Tile<T, kKeys, kPanelColumns> tiles[3];  // The queries make way for the output.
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
  Barrier& landed;  // The barrier counts the keys and values from warps of the same number.
  float own_biases[kOwnBiases] = {};  // The threads take a key each, head after head.

  __device__ AttendingEpilogue(Params const& params, Staging& staging, int, Barrier& landed, int m,
                               int n)
      : Base{params.operands.all, m, n},
        attention(params.attention),
        staging(staging),
        landed(landed) {}

  __device__ auto load_vectors(Position at) {
    this->m = attention.operands.all[kQuery].size[kRow];
    int const inner = Cluster::kSize > 1 ? Cluster::first_panel() : at.inner;
    auto const vectors = Base::load_vectors({at.outer, inner, at.row, at.column});
#pragma unroll
    for (int i = 0; i < kOwnBiases; ++i) {
      auto const block = block_at(at, (threadIdx.x + i * kThreads) / kKeys % kHeads);
      own_biases[i] = Block::key_bias(block, threadIdx.x % kKeys);
      this->m = block.queries;  // The rows after a packed sequence are the next one's.
    }
    return vectors;
  }

  __device__ void request_source(Position) const {}

  template <class Sums, class Vectors>
  __device__ void finish(Sums const& sums, Vectors const& vectors, Position at) {
    // The other warpgroup may still be reading the previous head.
    if constexpr (Cluster::kSize == 1) sync_consumers();
    stage(sums[0], vectors, at.row);
    if (Cluster::first_panel() != kQuery) return send(at.row);
#pragma unroll
    for (int i = 0; i < kOwnBiases; ++i) {
      if (threadIdx.x < kHeads * kKeys)
        staging.key_bias[threadIdx.x + i * kThreads] = own_biases[i];
    }
    if constexpr (Cluster::kSize > 1) {
      if (this->lane == 0) landed.arrive_and_expect_tx(2 * Cluster::kDown * kWarpBytes);
      landed.wait(0);
    }
    cutlass::arch::fence_view_async_shared();
    sync_consumers();

#pragma unroll 1
    for (int head = 0; head < kHeads; ++head) attend(at, head);
    staging.tiles[kQuery].template store_own_rows<kPanelColumns>(block_at(at, 0).output(),
                                                                 this->m - Cluster::top(), [] {});
  }

  __device__ void drain() const {}

 private:
  __device__ static void sync_consumers() { cutlass::arch::NamedBarrier::sync(kThreads, 0); }

  __device__ QueryBlock<AttentionConfig> block_at(Position at, int head) const {
    return {attention, at.inner * attention.heads + at.column / kHead + head, Cluster::row_block()};
  }

  // A warp's rows of keys or values go to each block that has queries. A bulk copy is slower, since
  // its sender must then outlive it.
  __device__ void send(int first_row) const {
    uint8_t* const from =
        staging.tiles[kQuery].bytes + (first_row - Cluster::top()) * kTileRowBytes;
    uint8_t* const to = staging.tiles[Cluster::first_panel()].bytes + first_row * kTileRowBytes;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWarpBytes; i += 32 * 16) {
      int const offset = i + this->lane * 16;
      auto const words = load_pack<4>(reinterpret_cast<uint32_t*>(from + offset));
#pragma unroll
      for (int rank = 0; rank < Cluster::kSize; rank += Cluster::kAcross)
        send_16_bytes(in_block(to, rank) + offset, words.values, in_block(&landed, rank));
    }
  }

  __device__ void attend(Position at, int head) {
    auto& [queries, keys, values] = staging.tiles;
    Block const block(block_at(at, head));
    typename Products::Scores scores;
    typename Products::Weights weights;
    Softmax<kKeys, kHead> softmax;
    Products::start_qk(scores, queries, (at.row - Cluster::top()) / kAtomRows * kAtomRows, keys,
                       head * kHead);
    finish_products(scores);
    block.apply(scores, 0, staging.key_bias + head * kKeys);
    softmax.weigh(scores);
    Products::round(weights, scores);
    Products::start_pv(softmax.sums, weights, values, head * kHead);
    finish_products(weights, softmax.sums);
    softmax.template write<kHead>(queries, head * kHead);
  }

  // A block's panels fill the first tiles. Rows past the sequence hold anything, even NaN, which a
  // weight of zero would not cancel.
  template <class Registers, class Vectors>
  __device__ void stage(Registers const& sums, Vectors const& vectors, int first_row) const {
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
      int const column = i / 2 * 8, row = first_row + lane_row(i % 2);
      auto const results = this->apply(sums, vectors, 0, column, i % 2, [](auto) {});
      auto const pair = convert<T>(get<0>(results));
      store_pack(staging.tiles[column / kPanelColumns].at(row - Cluster::top(),
                                                          column % kPanelColumns + lane_column()),
                 bit_cast<Pack<T, 2>>(row < this->m ? bit_cast<uint32_t>(pair) : 0u));
    }
  }
};

}  // namespace tvm_cutlass
