// Hopper's attention. One warp feeds pipelines of queries, keys and values by TMA, and warpgroups
// of 64 queries drain them with wgmma. A block stays resident, and walks over blocks of queries.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/attention/hopper_walk.cuh"

namespace tvm_cutlass {

template <class Config>
struct HopperAttention : Config {
  using T = typename Config::Element;
  using Config::kQueries, Config::kKeys, Config::kHead, Config::kValueHead, Config::kStages;
  using Config::kQueryStages, Config::kConsumerRegisters;
  using Block = MaskedBlock<Config>;
  static constexpr int kGroups = kQueries / kAtomRows, kProducerWarp = kGroups * 4;
  // Only a whole producer warpgroup can hand its registers to the consumers.
  static constexpr bool kMovesRegisters = kConsumerRegisters > 0;
  static constexpr int kThreads = kQueries * 2 + (kMovesRegisters ? kWarpgroupThreads : 32);

  using Queries = Tile<T, kQueries, std::max(kHead, kValueHead)>;  // And at last the output.
  using Keys = Tile<T, kKeys, kHead>;
  using Values = Tile<T, kKeys, kValueHead>;

  using Lookups =
      std::conditional_t<Config::kStagesLookups, StagedLookups<Config>, DirectLookups<Config>>;

  // What the biases of a block of keys ask for.
  enum class Masking { kHidden, kNone, kSome };

  struct Shared {
    Queries queries[kQueryStages];
    Keys keys[kStages];
    Values values[kStages];
    float key_bias[kStages][kKeys];
    Barrier queries_full[kQueryStages], queries_empty[kQueryStages];
    Barrier keys_full[kStages], keys_empty[kStages], values_full[kStages], values_empty[kStages];
    Masking masking[kStages];
    // The producer locates each block, since that takes divisions. The last place has no queries.
    BlockPlace places[kQueryStages];
    Lookups lookups[kProducerWarp];
  };

  struct Params : AttentionParams<Config> {
    TensorMap maps[3];
  };

  // The rows after the last packed sequence hold anything, even NaN, which a weight of zero would
  // not cancel. So a packed sequence's last block of keys is moved back to end with it.
  __device__ static int first_loaded(Block const& block, int first) {
    return block.params.packing ? min(first, block.keys - kKeys) : first;
  }

  template <int Width, class Destination>
  __device__ static void load(Params const& params, int operand, Position at, Destination& tile,
                              Barrier& barrier) {
    barrier.arrive_and_expect_tx(ceil_div(Width, 64) * Destination::kPanelBytes);
#pragma unroll
    for (at.column = 0; at.column < Width; at.column += 64)
      params.maps[operand].load(tile.bytes + at.column / 64 * tile.kPanelBytes, barrier, at);
  }

  __device__ static void produce(Params const& params, Shared& shared) {
    int const lane = threadIdx.x % 32;
    PipelineState<kQueryStages> query_state;
    PipelineState<kStages> state;
    auto const announce = [&](BlockPlace const& place) {
      shared.queries_empty[query_state.stage].wait(query_state.phase ^ 1);
      shared.places[query_state.stage] = place;
    };
    Schedule<Config, Block::kIsTriangular> schedule(params);
    for (; schedule.has_block(); schedule.advance()) {
      QueryBlock<Config> const place = schedule.block();
      if (schedule.work == blockIdx.x) grid_dependency_wait();
      if (!place.has_queries()) continue;
      Block const block(place);
      if (lane == 0) {
        announce(place);
        load<kHead>(params, kQuery, block.position(kQuery, block.first),
                    shared.queries[query_state.stage], shared.queries_full[query_state.stage]);
      }
      query_state.advance();

      for (int first = block.begin; first < block.end; first += kKeys, state.advance()) {
        int const stage = state.stage, loaded = first_loaded(block, first);
        Position const at = block.position(kKey, loaded);
        shared.keys_empty[stage].wait(state.phase ^ 1);
        if (lane == 0) load<kHead>(params, kKey, at, shared.keys[stage], shared.keys_full[stage]);
        float biases[kKeys / 32];
        bool is_hidden = block.skips_hidden_keys(), is_plain = params.scale > 0;
#pragma unroll
        for (int i = 0; i < kKeys / 32; ++i)
          biases[i] =
              block.key_bias(loaded + i * 32 + lane < first ? INT_MAX : loaded + i * 32 + lane);
#pragma unroll
        for (int i = 0; i < kKeys / 32; ++i) {
          shared.key_bias[stage][i * 32 + lane] = biases[i];
          is_hidden &= biases[i] == -INFINITY, is_plain &= biases[i] == 0;
        }
        is_hidden = __all_sync(~0u, is_hidden), is_plain = __all_sync(~0u, is_plain);
        shared.masking[stage] = is_hidden  ? Masking::kHidden
                                : is_plain ? Masking::kNone
                                           : Masking::kSome;
        __syncwarp();
        if (lane == 0) {
          shared.keys_full[stage].arrive();
          shared.values_empty[stage].wait(state.phase ^ 1);
          load<kValueHead>(params, kValue, at, shared.values[stage], shared.values_full[stage]);
        }
      }
    }
    if (lane == 0) announce({}), shared.queries_full[query_state.stage].arrive();
  }

  static constexpr int kTurnThreads = 2 * kWarpgroupThreads;

  __device__ static void give_turn(int group) {
    if constexpr (Config::kPingPong) cutlass::arch::NamedBarrier::arrive(kTurnThreads, group);
  }

  __device__ static void release(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
  }

  __device__ static void consume(Params const& params, Shared& shared, int group) {
    PipelineState<kQueryStages> query_state;
    PipelineState<kStages> state;
    if (group == kGroups - 1) give_turn(0);
    grid_dependency_wait();
    for (;; query_state.advance()) {
      Queries& queries = shared.queries[query_state.stage];
      shared.queries_full[query_state.stage].wait(query_state.phase);
      QueryBlock<Config> const place(params, shared.places[query_state.stage]);
      if (!place.has_queries()) return;
      Block const block(place);
      KeyWalk<Config, HopperAttention> walk(block, shared, queries, state, group);
      walk.run();
      walk.softmax.template write<kValueHead>(queries);
      auto const release_queries = [&] {
        cutlass::arch::fence_view_async_shared();
        release(shared.queries_empty[query_state.stage]);
      };
      queries.template store_own_rows<kValueHead>(block.output(), block.queries - block.first,
                                                  release_queries);
    }
  }

  __device__ static void run(Params const& params, Shared& shared) {
    launch_dependents();
    int const warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == kProducerWarp && cute::elect_one_sync()) {
      for (TensorMap const& map : params.maps) map.prefetch_description();
    } else if (warp == 0 && cute::elect_one_sync()) {
      // The keys' barrier waits for their biases too.
      init_barriers(shared.keys_full, 2), init_barriers(shared.keys_empty, kProducerWarp);
      init_barriers(shared.values_full, 1), init_barriers(shared.values_empty, kProducerWarp);
      init_barriers(shared.queries_full, 1), init_barriers(shared.queries_empty, kProducerWarp);
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if (warp >= kProducerWarp) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kGroups == 2 ? 40 : 32>();
      if (warp == kProducerWarp) produce(params, shared);
    } else {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(params, shared, warp / 4);
    }
  }

  static cudaError_t launch(Call const& call) {
    Params params{AttentionParams<Config>(call)};
    bool const has_keys = call.operands[kKey].size[kRow] > 0;
    if (!params.is_legal() || !has_keys || !params.is_output_aligned()) return kDeclined;
    for (int number : {kQuery, kKey, kValue}) {
      Operand operand = params.operands.all[number];
      if (call.packing) operand.size[kRow] *= std::exchange(operand.size[kOuter], 1);
      if (operand.size[kRow] > 1 && operand.stride[kRow] == 0) return kDeclined;
      TVM_CUTLASS_TRY(params.maps[number].describe(operand, sizeof(T), kColumn, kTileRowBytes,
                                                   number == kQuery ? kQueries : kKeys));
    }
    int capacity;
    TVM_CUTLASS_TRY(Launcher<HopperAttention>::capacity(capacity));
    return Launcher<HopperAttention>::launch(std::min<int64_t>(params.count, capacity), call.stream,
                                             params);
  }
};

}  // namespace tvm_cutlass
