// A tile of Q, K, V or the output in shared memory: panels of 128-byte rows, swizzled as wgmma
// wants them, which also suits ldmatrix.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"
#include "kernels/common/vectors.cuh"

namespace tvm_cutlass {

// Where attention's results go, through the tree of its epilogue. That tree reads only scalars.
template <class Result, class Tree>
struct Destination {
  Result* data;
  int64_t stride;
  decltype(Evaluator<Tree>::template load<1>(nullptr, {})) scalars;

  __device__ Destination(Result* data, int64_t stride, Operand const* operands)
      : data(data), stride(stride), scalars(Evaluator<Tree>::template load<1>(operands, {})) {}

  template <class T, int N>
  __device__ Pack<Result, N> finished(Pack<T, N> const& values) const {
    auto const apply = [&](float value) {
      return get<0>(Evaluator<Tree>::apply(Pack<float, 1>{value}, scalars))[0];
    };
    Pack<decltype(apply(0)), N> results;
#pragma unroll
    for (int i = 0; i < N; ++i) results[i] = apply(float(values[i]));
    return convert<Result>(results);
  }
};

template <class Result>
struct Destination<Result, void> {
  Result* data;
  int64_t stride;

  __device__ Destination(Result* data, int64_t stride, Operand const*)
      : data(data), stride(stride) {}

  template <int N>
  __device__ Pack<Result, N> finished(Pack<Result, N> const& values) const {
    return values;
  }
};

template <class T, int Rows, int Columns>
struct Tile {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kPanelBytes = Rows * 128;
  uint8_t bytes[ceil_div(Columns * sizeof(T), 128) * kPanelBytes];

  __device__ T* at(int row, int column) {
    unsigned const byte = column * sizeof(T);
    return reinterpret_cast<T*>(bytes + byte / 128 * kPanelBytes +
                                swizzle<128>(row * 128 + byte % 128));
  }

  // Starts copying `rows` rows of `Width` elements. Zeros fill the other rows, and each row up to a
  // multiple of 16 columns, the depth of an atom.
  template <int Width, int Threads>
  __device__ void load(T const* from, int64_t stride, int rows, bool is_vectorized) {
    constexpr int kPadded = ceil_div(Width, 16) * 16;
    if (is_vectorized) {
      for_each_vector<Rows, kPadded, kVector, Threads>([&](int row, int column) {
        bool const is_inside = row < rows && column < Width;
        cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(
            at(row, column), is_inside ? from + row * stride + column : from, is_inside);
      });
    } else {
      for_each_vector<Rows, kPadded, 1, Threads>([&](int row, int column) {
        *at(row, column) = row < rows && column < Width ? from[row * stride + column] : T(0);
      });
    }
  }

  // Each warp copies out the 16 rows that it wrote, as far as they are among the first `rows`.
  // `release` runs once the tile has been read, so that no fence in it waits for the stores.
  template <int Width, class Output, class Release>
  __device__ void store_own_rows(Output const& output, int rows, Release release) {
    // Eight lanes take 128 bytes of a row, so a warp takes four rows at a time.
    constexpr int kPanels = ceil_div(Width, 8 * kVector);
    int const lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 8;
    int const column = lane % 8 * kVector;
    Pack<T, kVector> vectors[4][kPanels];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      T const* from = at(row + i / kPanels * 4, column + i % kPanels * 8 * kVector);
      vectors[i / kPanels][i % kPanels] = load_pack<kVector>(from);
    }
    release();
    auto* to = output.data + row * output.stride + column;
#pragma unroll
    for (int i = 0; i < 4; ++i, to += 4 * output.stride) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (row + i * 4 < rows && column + panel * 8 * kVector < Width)
          store_pack(to + panel * 8 * kVector, output.finished(vectors[i][panel]));
      }
    }
  }

  // This store moves one element at a time, and so takes any alignment.
  template <int Width, class Output>
  __device__ void store_own_elements(Output const& output, int rows) {
    __syncwarp();
    for (unsigned i = threadIdx.x % 32; i < 16 * Width; i += 32) {
      int const row = threadIdx.x / 32 * 16 + i / Width, column = i % Width;
      if (row < rows)
        output.data[row * output.stride + column] =
            output.finished(Pack<T, 1>{*at(row, column)})[0];
    }
  }
};

// Two neighbouring values, rounded, as a register of an atom's operand.
template <class T>
__device__ uint32_t pack_pair(float const* pair) {
  return bit_cast<uint32_t>(convert<T>(Pack<float, 2>{pair[0], pair[1]}));
}

}  // namespace tvm_cutlass
