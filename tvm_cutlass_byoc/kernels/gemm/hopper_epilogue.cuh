// The epilogue of Hopper's GEMM, run by each warp on its own 16 rows of every atom.
//
// A staged epilogue rounds the first output into chunks of shared memory, which TMA writes out. If
// the chunks hold the warp's whole share, TMA first fills them with a source, such as a residual,
// during the main loop. A second output in 8 bits has chunks of its own. An unstaged epilogue takes
// any alignment. Its lanes trade 16-bit results, so that each store covers a run of one row.
#pragma once

#include "kernels/common/tma.cuh"
#include "kernels/gemm/hopper_tree.cuh"

namespace tvm_cutlass {

template <class Config, class Tree, int Atoms, int Width>
struct HopperEpilogue : HopperTree<Config, Tree, Atoms, Width, 1, (Config::kSlots > 0)> {
  using Base = HopperTree<Config, Tree, Atoms, Width, 1, (Config::kSlots > 0)>;
  using Base::m, Base::n, Base::lane;
  using Evaluate = Evaluator<Tree>;
  using Output = typename Evaluate::template Output<0>;
  using Element = typename Output::Element;

  static constexpr bool kNeedsRegisters = false;  // Beyond what the accumulators call for.
  static constexpr int kSlots = Config::kSlots;   // Chunks of shared memory for each warp.
  static constexpr int kStagedSource = Config::kStagedSource;  // An operand's number, or -1.
  static constexpr bool kStaged = kSlots > 0;
  static constexpr int kRowBytes = Width * sizeof(Element);
  // A chunk's row is this long.
  static constexpr int kChunkBytes = std::min(kRowBytes & -kRowBytes, 128);
  static constexpr int kChunkColumns = kChunkBytes / sizeof(Element);
  static constexpr int kChunks = Width / kChunkColumns;
  static_assert(kStagedSource < 0 || kSlots == Atoms * kChunks);

  // Two bytes are too few for a store of their own.
  static constexpr bool kStagesBytes = Config::kByteSlots > 0;
  using ByteOutput = typename Evaluate::template Output<kStagesBytes>;
  using Byte = typename ByteOutput::Element;

  static constexpr bool kStoresRows = !kStaged && sizeof(Element) == 2;

  using Slots = uint8_t[kStaged ? kSlots : 1][kStaged ? 16 * kChunkBytes : 16];
  static constexpr int kWarps = Config::kConsumers * 4, kByteSlotSize = 16 * kChunkColumns;
  // Every warp's slots, and then every warp's byte slots.
  using Staging = uint8_t[kWarps * (sizeof(Slots) + Config::kByteSlots * kByteSlotSize)];

  struct Params {
    TensorMap output, source, bytes;
    Operands<Config::kOperands> operands;

    explicit Params(Call const& call) : operands(call) {}

    cudaError_t describe() {
      if (!kStaged) return cudaSuccess;
      Operand const* all = operands.all;
      if (all[kB].size[kRow] % 2 || !Evaluate::allows(all, 2)) return kDeclined;
      if constexpr (kStagedSource >= 0)
        TVM_CUTLASS_TRY(
            source.describe(all[kStagedSource], sizeof(Element), kColumn, kChunkBytes, 16));
      if constexpr (kStagesBytes)
        TVM_CUTLASS_TRY(bytes.describe(all[ByteOutput::kNumber], 1, kColumn, kChunkColumns, 16));
      return output.describe(all[Output::kNumber], sizeof(Element), kColumn, kChunkBytes, 16);
    }

    __device__ void prefetch_descriptions() const {
      if (kStaged) output.prefetch_description();
      if (kStagedSource >= 0) source.prefetch_description();
      if (kStagesBytes) bytes.prefetch_description();
    }
  };

  Params const& params;
  Slots& slots;
  uint8_t* byte_slots;
  Barrier& source_landed;
  int phase = 0;

  __device__ HopperEpilogue(Params const& params, Staging& staging, int warp, Barrier& barrier,
                            int m, int n)
      : Base{params.operands.all, m, n},
        params(params),
        slots(reinterpret_cast<Slots*>(staging)[warp]),
        byte_slots(staging + kWarps * sizeof(Slots) + warp * Config::kByteSlots * kByteSlotSize),
        source_landed(barrier) {}

  __device__ void request_source(Position at) const {
    if (kStagedSource < 0 || lane != 0) return;
    cute::tma_store_wait<0>();
    int bytes = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      Position const chunk = moved(at, slot / kChunks * 64, slot % kChunks * kChunkColumns);
      if (!is_inside(chunk)) continue;
      params.source.load(slots[slot], source_landed, chunk);
      bytes += sizeof(slots[slot]);
    }
    source_landed.arrive_and_expect_tx(bytes);
  }

  template <class Sums, class Vectors>
  __device__ void finish(Sums const& sums, Vectors const& vectors, Position at) {
    if constexpr (kStagedSource >= 0) source_landed.wait(phase), phase ^= 1;
    store(at, [&](uint8_t* slot, int atom, int column, int half) {
      return compute(sums[atom], vectors, at, slot, atom, column, half);
    });
  }

  // Writes the staged outputs. `results_at` gives this lane's pairs among 8 columns, in one row.
  template <class ResultsAt>
  __device__ void store(Position at, ResultsAt results_at) {
    // A chunk's stores are one group, so the fewer slots say how many groups may be in flight.
    constexpr int kInFlight = kStagesBytes ? Config::kByteSlots : kSlots;
#pragma unroll
    for (int chunk = 0; chunk < Atoms * kChunks; ++chunk) {
      int const atom = chunk / kChunks, first_column = chunk % kChunks * kChunkColumns;
      uint8_t* const slot = slots[kStaged ? chunk % std::max(kSlots, 1) : 0];
      uint8_t* const byte_slot = byte_slots + chunk % std::max(kInFlight, 1) * kByteSlotSize;
      if constexpr (kStaged && (kStagedSource < 0 || kStagesBytes)) {
        static_assert(Atoms * kChunks % kSlots == 0 && kSlots % kInFlight == 0);
        if (lane == 0) cute::tma_store_wait<kInFlight - 1>();
        __syncwarp();
      }
      // All of a chunk is computed before any is written, so that its loads can be issued together.
      Pack<Element, 2> rounded[kChunkColumns / 4];
      [[maybe_unused]] Pack<Byte, 2> bytes[kChunkColumns / 4];
#pragma unroll
      for (int i = 0; i < kChunkColumns / 4; ++i) {
        auto const results = results_at(slot, atom, first_column + i / 2 * 8, i % 2);
        rounded[i] = convert<Element>(get<0>(results));
        if constexpr (kStagesBytes) bytes[i] = convert<Byte>(get<1>(results));
      }
      if constexpr (kStaged) {
        fill(slot, rounded);
        if constexpr (kStagesBytes) fill(byte_slot, bytes);
        cute::tma_store_fence();
        __syncwarp();
        Position corner = moved(at, atom * 64, first_column);
        // A box that passes the end of its group would overwrite the next group's rows.
        bool const is_cut = kIsGrouped<Config> && corner.row + kWarpRows > m;
        if constexpr (kIsGrouped<Config>) corner.inner = 0;  // All groups share the outputs.
        if (is_cut) {
          store_pairs<Output>(rounded, corner);
          if constexpr (kStagesBytes) store_pairs<ByteOutput>(bytes, corner);
        }
        if (lane == 0) {
          if (is_inside(corner) && !is_cut) {
            params.output.store(slot, corner);
            if (kStagesBytes) params.bytes.store(byte_slot, corner);
          }
          cute::tma_store_arrive();
        }
      } else if constexpr (kStoresRows) {
        store_rows(rounded, moved(at, atom * 64, first_column));
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ void drain() const {
    if (kStaged && lane == 0) cute::tma_store_wait<0>();
  }

 private:
  __device__ bool is_inside(Position at) const { return at.row < m && at.column < n; }

  template <class T>
  __device__ static T* at_row(uint8_t* slot, int row, int column) {
    constexpr int kBytes = kChunkColumns * sizeof(T);
    return reinterpret_cast<T*>(slot + swizzle<kBytes>(row * kBytes + column * sizeof(T)));
  }

  template <class T>
  __device__ static T* in_slot(uint8_t* slot, int column, int half) {
    return at_row<T>(slot, lane_row(half), column % kChunkColumns + lane_column());
  }

  // One stmatrix writes four pairs of 16-bit values.
  template <class T>
  __device__ void fill(uint8_t* slot, Pack<T, 2> const (&pairs)[kChunkColumns / 4]) const {
    constexpr bool kByMatrices = sizeof(T) == 2 && kChunkColumns >= 16;
#pragma unroll
    for (int i = 0; i < kChunkColumns / 4; i += kByMatrices ? 4 : 1) {
      if constexpr (kByMatrices) {
        auto const word = [&](int j) { return bit_cast<uint32_t>(pairs[i + j]); };
        auto* row = at_row<T>(slot, lane % 16, i * 4 + lane / 16 * 8);
        cute::SM90_U32x4_STSM_N::copy(word(0), word(1), word(2), word(3),
                                      *reinterpret_cast<cute::uint128_t*>(row));
      } else {
        store_pack(in_slot<T>(slot, i / 2 * 8, i % 2), pairs[i]);
      }
    }
  }

  template <class To>
  __device__ void store_pairs(Pack<typename To::Element, 2> const (&pairs)[kChunkColumns / 4],
                              Position corner) const {
#pragma unroll
    for (int i = 0; i < kChunkColumns / 4; ++i) {
      Position const at = moved(corner, lane_row(i % 2), i / 2 * 8 + lane_column());
      if (is_inside(at)) To::store(params.operands.all, at, pairs[i]);
    }
  }

  // A store takes as long as the sectors that it touches, however little of each it fills. A lane
  // has one row of several groups of 8 columns, and trades that for several rows of one group.
  __device__ void store_rows(Pack<Element, 2> const (&pairs)[kChunkColumns / 4],
                             Position corner) const {
    constexpr int kGroups = kChunkColumns / 8;
    int const group = lane_row() % kGroups;
    Operand const& output = params.operands.all[Output::kNumber];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[kGroups];
#pragma unroll
      for (int i = 0; i < kGroups; ++i) words[i] = bit_cast<uint32_t>(pairs[i * 2 + half]);
#pragma unroll
      for (int bit = 1; bit < kGroups; bit *= 2) {
#pragma unroll
        for (int i = 0; i < kGroups; ++i) {
          if (i & bit) continue;
          uint32_t &low = words[i], &high = words[i | bit];
          uint32_t const taken = __shfl_xor_sync(~0u, group & bit ? low : high, bit * 4);
          low = group & bit ? taken : low, high = group & bit ? high : taken;
        }
      }
      Position const at = moved(corner, lane_row(half) - group, group * 8 + lane_column());
      Element* to = row_start<Element>(output, at) + at.column;
      int const rows = at.column < n ? m - at.row : 0;
      bool const has_second = at.column + 1 < n;
#pragma unroll
      for (int i = 0; i < kGroups; ++i, to += output.stride[kRow]) {
        auto const pair = bit_cast<Pack<Element, 2>>(words[i]);
        bool const is_word = has_second && reinterpret_cast<uintptr_t>(to) % 4 == 0;
        if (i < rows && is_word) store_pack(to, pair);
        if (i < rows && !is_word) to[0] = pair[0];
        if (i < rows && !is_word && has_second) to[1] = pair[1];
      }
    }
  }

  // This lane's pair among 8 columns, in its upper or lower row. Writes what `store` does not.
  template <class Registers, class Vectors>
  __device__ auto compute(Registers const& sums, Vectors const& vectors, Position corner,
                          uint8_t* slot, int atom, int column, int half) const {
    Position const at = moved(corner, atom * 64 + lane_row(half), column + lane_column());
    auto const results = this->apply(sums, vectors, atom, column, half, [&](auto source) {
      using Source = decltype(source);
      if constexpr (Source::kNumber == kStagedSource) {
        return load_pack<2>(in_slot<typename Source::Element>(slot, column, half));
      } else {
        return this->load_pair(source, at);
      }
    });
    if constexpr (kStaged) {
      if (is_inside(at))
        Evaluate::template store<1 + kStagesBytes>(params.operands.all, at, results);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto const one =
            cuda::std::apply([i](auto... pairs) { return make_tuple(pick(pairs, i)...); }, results);
        if (is_inside(moved(at, 0, i)))
          Evaluate::template store<kStoresRows>(params.operands.all, moved(at, 0, i), one);
      }
    }
    return results;
  }

  template <class T>
  __device__ static Pack<T, 1> pick(Pack<T, 2> const& pair, int i) {
    return {pair.values[i]};
  }
};

}  // namespace tvm_cutlass
