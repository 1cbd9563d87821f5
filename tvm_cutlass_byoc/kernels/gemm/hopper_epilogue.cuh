// The epilogue of Hopper's GEMM, run by each warp on its own 16 rows of every atom.
//
// A staged epilogue rounds the first output into chunks of shared memory, which TMA writes out. If
// the chunks hold the warp's whole share, TMA first fills them with a source, such as a residual,
// during the main loop. An unstaged epilogue takes any alignment, one element at a time.
#pragma once

#include "kernels/common/tma.cuh"
#include "kernels/gemm/moments.cuh"

namespace tvm_cutlass {

template <class Config, class Tree, int Atoms, int Width>
struct HopperEpilogue {
  using Evaluate = Evaluator<Tree>;
  using Accumulator = typename Config::Accumulator;
  using Output = typename Evaluate::template Output<0>;
  using Element = typename Output::Element;

  static constexpr int kSlots = Config::kSlots;  // Chunks of shared memory for each warp.
  static constexpr int kStagedSource = Config::kStagedSource;  // An operand's number, or -1.
  static constexpr bool kStaged = kSlots > 0;
  static constexpr int kRowBytes = Width * sizeof(Element);
  static constexpr int kChunkBytes = std::min(kRowBytes & -kRowBytes, 128);  // Of one row.
  static constexpr int kChunkColumns = kChunkBytes / sizeof(Element);
  static constexpr int kChunks = Width / kChunkColumns;
  static_assert(kStagedSource < 0 || kSlots == Atoms * kChunks);

  struct Staging {
    uint8_t slots[kStaged ? kSlots : 1][kStaged ? 16 * kChunkBytes : 16];
  };

  struct Params {
    TensorMap output, source;
    Operands<Config::kOperands> operands;

    explicit Params(Call const& call) : operands(call) {}

    cudaError_t describe() {
      if (!kStaged) return cudaSuccess;
      Operand const* all = operands.all;
      if (all[kB].size[kRow] % 2 || !Evaluate::allows(all, 2)) return kDeclined;
      if constexpr (kStagedSource >= 0)
        TVM_CUTLASS_TRY(
            source.describe(all[kStagedSource], sizeof(Element), kColumn, kChunkBytes, 16));
      return output.describe(all[Output::kNumber], sizeof(Element), kColumn, kChunkBytes, 16);
    }

    __device__ void prefetch_descriptions() const {
      if (kStaged) output.prefetch_description();
      if (kStagedSource >= 0) source.prefetch_description();
    }
  };

  Params const& params;
  Staging& staging;
  Barrier& source_landed;
  int m, n;
  int lane = threadIdx.x % 32;
  int phase = 0;

  // Two neighbouring columns. Past the edge it reads other elements, whose results are dropped.
  template <class Source>
  __device__ auto load_pair(Source, Position at) const {
    at.row = min(at.row, m - 1);
    if constexpr (kStaged) {
      at.column = min(at.column, n - 2);
      return Source::template load<2>(params.operands.all, at);
    } else {
      auto const one = [&](int column) {
        return Source::template load<1>(params.operands.all,
                                        {at.outer, at.inner, at.row, min(column, n - 1)})[0];
      };
      return Pack<typename Source::Element, 2>{one(at.column), one(at.column + 1)};
    }
  }

  // Vectors are read before the main loop, which hides their latency. Each lane holds two of every
  // 64 columns, and the two rows of each atom that it computes.
  __device__ auto load_vectors(Position at) const {
    return Evaluate::map_sources([&](auto source) {
      using Source = decltype(source);
      using Pair = Pack<typename Source::Element, 2>;
      if constexpr (Source::kKind == Kind::kPerColumn) {
        Array<Pair, ceil_div(Width, 64)> pairs;
#pragma unroll
        for (int i = 0; i < ceil_div(Width, 64); ++i)
          pairs.values[i] = load_pair(source, moved(at, 0, i * 64 + lane * 2));
        return pairs;
      } else if constexpr (Source::kKind == Kind::kPerRow) {
        Array<Pair, Atoms * 2> pairs;
#pragma unroll
        for (int i = 0; i < Atoms * 2; ++i)
          pairs.values[i] = load_pair(source, moved(at, i / 2 * 64 + i % 2 * 8 + lane / 4, 0));
        return pairs;
      } else {
        return 0;
      }
    });
  }

  // Moments from the main loop take the place of those that `load_vectors` would have read.
  template <class Vectors>
  __device__ void take_moments(Moments<Config> (&moments)[Atoms * 2], Problem const& problem,
                               Position at, Vectors& vectors) const {
#pragma unroll
    for (int i = 0; i < Atoms * 2; ++i) {
      Position const row = moved(at, i / 2 * 64 + i % 2 * 8 + lane / 4, 0);
      moments[i].template finish<4>(problem);
      if (at.column == 0 && lane % 4 == 0 && row.row < m)
        moments[i].store(params.operands.all, row);
    }
    auto const replace = [&](auto source, auto vector) {
      constexpr int kNumber = decltype(source)::kNumber;
      if constexpr (kNumber == Config::kScale || kNumber == Config::kMean) {
#pragma unroll
        for (int i = 0; i < Atoms * 4; ++i)
          vector.values[i / 2][i % 2] =
              kNumber == Config::kScale ? moments[i / 2].scale : moments[i / 2].mean;
      }
      return vector;
    };
    vectors = Evaluate::map_sources(replace, vectors);
  }

  __device__ void request_source(Position at) const {
    if (kStagedSource < 0 || lane != 0) return;
    cute::tma_store_wait<0>();
    source_landed.arrive_and_expect_tx(sizeof(Staging));
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      params.source.load(staging.slots[slot], source_landed,
                         moved(at, slot / kChunks * 64, slot % kChunks * kChunkColumns));
    }
  }

  // `sums` is laid out as wgmma leaves it: of every 8 columns, a lane has two in each of two rows.
  template <class Sums, class Vectors>
  __device__ void finish(Sums const& sums, Vectors const& vectors, Position at) {
    if constexpr (kStagedSource >= 0) source_landed.wait(phase), phase ^= 1;
#pragma unroll
    for (int chunk = 0; chunk < Atoms * kChunks; ++chunk) {
      int const atom = chunk / kChunks, first_column = chunk % kChunks * kChunkColumns;
      uint8_t* const slot = staging.slots[kStaged ? chunk % std::max(kSlots, 1) : 0];
      if constexpr (kStaged && kStagedSource < 0) {
        static_assert(Atoms * kChunks % kSlots == 0);
        if (lane == 0) cute::tma_store_wait<kSlots - 1>();
        __syncwarp();
      }
      // All of a chunk is computed before any is written, so that its loads can be issued together.
      Pack<Element, 2> rounded[kChunkColumns / 4];
#pragma unroll
      for (int i = 0; i < kChunkColumns / 4; ++i)
        rounded[i] = compute(sums[atom], vectors, at, slot, atom, first_column + i / 2 * 8, i % 2);
      if constexpr (kStaged) {
#pragma unroll
        for (int i = 0; i < kChunkColumns / 4; ++i)
          store_pack(in_slot<Element>(slot, i / 2 * 8, i % 2), rounded[i]);
        cute::tma_store_fence();
        __syncwarp();
        if (lane == 0) params.output.store(slot, moved(at, atom * 64, first_column));
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ void drain() const {
    if (kStaged && lane == 0) cute::tma_store_wait<0>();
  }

 private:
  template <class T, int N>
  struct Array {
    T values[N];
  };

  __device__ static Position moved(Position at, int rows, int columns) {
    return {at.outer, at.inner, at.row + rows, at.column + columns};
  }

  template <class T>
  __device__ T* in_slot(uint8_t* slot, int column, int half) const {
    int const row = half * 8 + lane / 4, in_chunk = column % kChunkColumns + lane % 4 * 2;
    return reinterpret_cast<T*>(slot +
                                swizzle<kChunkBytes>(row * kChunkBytes + in_chunk * sizeof(T)));
  }

  // This lane's pair among 8 columns, in its upper or lower row. Writes whatever is not staged.
  template <class Registers, class Vectors>
  __device__ Pack<Element, 2> compute(Registers const& sums, Vectors const& vectors,
                                      Position corner, uint8_t* slot, int atom, int column,
                                      int half) const {
    Position const at = moved(corner, atom * 64 + half * 8 + lane / 4, column + lane % 4 * 2);
    auto const loaded = Evaluate::map_sources(
        [&](auto source, auto const& vector) {
          using Source = decltype(source);
          if constexpr (Source::kKind == Kind::kPerColumn) {
            return from_lane(vector.values[column / 64], column % 64 / 2 + lane % 4);
          } else if constexpr (Source::kKind == Kind::kPerRow) {
            return vector.values[atom * 2 + half];
          } else if constexpr (Source::kNumber == kStagedSource) {
            return load_pack<2>(in_slot<typename Source::Element>(slot, column, half));
          } else {
            return load_pair(source, at);
          }
        },
        vectors);
    int const first = column / 2 + half * 2;
    Pack<Accumulator, 2> const pair{Accumulator(sums[first]), Accumulator(sums[first + 1])};
    auto const results = Evaluate::apply(pair, loaded);
    if constexpr (kStaged) {
      if (at.row < m && at.column < n)
        Evaluate::template store<1>(params.operands.all, at, results);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto const one =
            cuda::std::apply([i](auto... pairs) { return make_tuple(pick(pairs, i)...); }, results);
        if (at.row < m && at.column + i < n)
          Evaluate::store(params.operands.all, moved(at, 0, i), one);
      }
    }
    return convert<Element>(get<0>(results));
  }

  template <class T>
  __device__ static Pack<T, 1> pick(Pack<T, 2> const& pair, int i) {
    return {pair.values[i]};
  }
};

}  // namespace tvm_cutlass
