// The main loop of Hopper's attention.
//
// The tensor cores must have work while a softmax runs. With `kOverlaps`, a warpgroup starts the
// previous block's P V before its softmax. With `kPingPong`, the warpgroups take turns to start
// their products, so that one's softmax falls within another's products.
#pragma once

#include "kernels/attention/mask.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/wgmma.cuh"
#include "kernels/common/tma.cuh"

namespace tvm_cutlass {

// A warpgroup's walk over the keys of one block of queries.
template <class Config, class Kernel>
struct KeyWalk {
  using Block = MaskedBlock<Config>;
  using Products = WgmmaProducts<Config>;
  using Shared = typename Kernel::Shared;
  using Queries = typename Kernel::Queries;
  using Lookups = typename Kernel::Lookups;
  using Masking = typename Kernel::Masking;
  static constexpr int kKeys = Config::kKeys, kStages = Config::kStages;

  Block const& block;
  Shared& shared;
  Queries& queries;
  PipelineState<kStages>& state;
  int const group;
  int first;
  Softmax<kKeys, Products::kOutputColumns> softmax;
  typename Products::Scores scores;
  typename Products::Weights weights;

  __device__ KeyWalk(Block const& block, Shared& shared, Queries& queries,
                     PipelineState<kStages>& state, int group)
      : block(block),
        shared(shared),
        queries(queries),
        state(state),
        group(group),
        first(block.begin) {}

  __device__ void run() {
    request_lookups();
    while (first < block.end) {
      if (!await_keys()) {
        skip();
        continue;
      }
      take_turn();
      start_qk();
      pass_turn();
      finish_products(scores);
      PipelineState<kStages> pending = weigh();
      prepare_pv();
      for (bool goes_on = Config::kOverlaps && first < block.end && await_keys(); goes_on;) {
        take_turn();
        start_qk();
        start_pv(pending);
        pass_turn();
        finish_products<1>(scores);
        PipelineState<kStages> const next = weigh();
        // Left alone, ptxas waits for P V before the softmax. It cannot move that wait above this
        // loop, which seems to need the weights' sum, though no sum is negative.
        int const zero = softmax.row_sum[0] + softmax.row_sum[1] < 0;
        goes_on = first < block.end && await_keys(zero);
        finish_pv(pending);
        prepare_pv();
        pending = next;
      }
      start_pv(pending);
      finish_pv(pending);
    }
  }

  __device__ int first_query() const { return block.first + group * kAtomRows; }

  __device__ Lookups& lookups() const { return shared.lookups[threadIdx.x / 32]; }

  __device__ void request_lookups() const {
    if (first < block.end) lookups().request(block, Kernel::first_loaded(block, first));
  }

  __device__ void advance() {
    first += kKeys, state.advance();
    request_lookups();
  }

  // Returns whether this warpgroup sees any of them.
  __device__ bool await_keys(int zero = 0) const {
    shared.keys_full[state.stage].wait(state.phase ^ zero);
    bool const is_idle = shared.masking[state.stage] == Masking::kHidden ||
                         first_query() >= block.queries ||
                         block.is_out_of_sight(first_query(), kAtomRows, first);
    // The vote tells the compiler that a warp stays together, as wgmma needs.
    return !__any_sync(~0u, is_idle);
  }

  __device__ void skip() {
    take_turn();
    pass_turn();
    Kernel::release(shared.keys_empty[state.stage]);
    shared.values_full[state.stage].wait(state.phase);
    Kernel::release(shared.values_empty[state.stage]);
    advance();
  }

  __device__ void start_qk() {
    Products::start_qk(scores, queries, group * kAtomRows, shared.keys[state.stage]);
  }

  // Moves on to the next keys. Returns the stage that will hold these weights' values.
  __device__ PipelineState<kStages> weigh() {
    PipelineState<kStages> const own = state;
    int const loaded = Kernel::first_loaded(block, first);
    bool const is_plain = shared.masking[own.stage] == Masking::kNone && block.only_hides();
    if (!is_plain) {
      block.apply(scores, loaded, shared.key_bias[own.stage], lookups());
    } else if (!block.is_in_full_sight(first_query(), kAtomRows, loaded)) {
      block.hide_out_of_sight(scores, loaded);
    }
    Kernel::release(shared.keys_empty[own.stage]);
    advance();
    softmax.weigh(scores, is_plain ? block.params.scale : 1);
    return own;
  }

  __device__ void prepare_pv() {
    softmax.rescale();
    Products::round(weights, scores);
  }

  __device__ void start_pv(PipelineState<kStages> at) {
    shared.values_full[at.stage].wait(at.phase);
    Products::start_pv(softmax.sums, weights, shared.values[at.stage]);
  }

  __device__ void finish_pv(PipelineState<kStages> at) {
    finish_products(weights, softmax.sums);
    Kernel::release(shared.values_empty[at.stage]);
  }

  // Each warpgroup has one turn for each block of keys, even one that it skips.
  __device__ void take_turn() const {
    if constexpr (Config::kPingPong) cutlass::arch::NamedBarrier::sync(Kernel::kTurnThreads, group);
  }
  __device__ void pass_turn() const {
    Kernel::give_turn(group + 1 == Kernel::kGroups ? 0 : group + 1);
  }
};

}  // namespace tvm_cutlass
