// The main loop that takes any size, stride and alignment, by loading one element at a time.
#pragma once

#include "kernels/common/mma_sync.cuh"
#include "kernels/convolution/windows.cuh"
#include "kernels/gemm/block_scales.cuh"
#include "kernels/gemm/tiled.cuh"

namespace tvm_cutlass {

template <class Config>
struct AnyMainLoop {
  using Accumulator = typename Config::Accumulator;
  using A = typename Config::A;
  // fp16 holds every fp8 value.
  using T = std::conditional_t<std::is_class_v<A> && sizeof(A) == 1, half_t, A>;
  static constexpr int kTile = 64, kTileK = 32, kThreads = 128;
  static constexpr int kLoads = kTile * kTileK / kThreads;
  static_assert(Config::kTileM == kTile && Config::kTileN == kTile);

  using Tile = T[kTile][kTileK + 16 / sizeof(T)];
  struct Shared {
    Tile a, b;
  };

  static bool takes(Operand const*) { return true; }

  // Neighbouring threads take neighbouring elements in memory.
  template <class Element, bool Transposed, class Patches = void>
  struct Loader {
    Operand const& operand;
    Position corner;
    Element held[kLoads];

    __device__ static int row(int i) {
      return Transposed ? threadIdx.x % kTile : (i * kThreads + threadIdx.x) / kTileK;
    }
    __device__ static int column(int i) {
      return Transposed ? (i * kThreads + threadIdx.x) / kTile : threadIdx.x % kTileK;
    }
    __device__ void load(int k, int last_k) {
      if constexpr (std::is_void_v<Patches>) {
        Element const* start = row_start<Element>(operand, corner) + k * operand.stride[kColumn];
        int const rows = operand.size[kRow] - corner.row;
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          int64_t const offset =
              row(i) * operand.stride[kRow] + column(i) * operand.stride[kColumn];
          held[i] = row(i) < rows && column(i) < last_k - k ? start[offset] : Element(0);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          Pixel const window = Patches::corner(operand, corner.row + row(i));
          auto const* element =
              Patches::template element<Element>(operand, window, corner.inner, k + column(i));
          held[i] = element && column(i) < last_k - k ? *element : Element(0);
        }
      }
    }
    __device__ void store(Tile& tile) const {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if constexpr (std::is_same_v<Element, T> || std::is_integral_v<T>) {  // It keeps its bits.
          tile[row(i)][column(i)] = held[i];
        } else {
          tile[row(i)][column(i)] = convert<T>(held[i]);
        }
      }
    }
  };

  // Adds the product of 16 rows and 8 columns of the tiles to a lane's four sums.
  __device__ static void multiply(Accumulator* sums, Shared const& tiles, int row, int column) {
    int const g = lane_row(), q = threadIdx.x % 4;
    if constexpr (sizeof(T) <= 2) {
      auto const word = [q](T const* line, int index) {
        return reinterpret_cast<uint32_t const*>(line)[index + q];
      };
#pragma unroll
      for (int w = 0; w < kTileK * sizeof(T) / 4; w += 8) {
        T const *upper = tiles.a[row + g], *lower = tiles.a[row + g + 8],
                *line = tiles.b[column + g];
        uint32_t const a[] = {word(upper, w), word(lower, w), word(upper, w + 4),
                              word(lower, w + 4)};
        uint32_t const b[] = {word(line, w), word(line, w + 4)};
        mma_sync<T, std::conditional_t<std::is_integral_v<T>, typename Config::B, T>>(sums, a, b);
      }
    } else {
#pragma unroll 4
      for (int k = 0; k < kTileK; ++k) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[i] += tiles.a[row + g + i / 2 * 8][k] * tiles.b[column + q * 2 + i % 2][k];
      }
    }
  }

  template <int Pitch>
  __device__ static void run(Operand const* operands, Position corner, int first_k, int last_k,
                             Shared& shared, Accumulator* tile) {
    using Patches = typename Config::Patches;
    int source = kA;
    if constexpr (!std::is_void_v<Patches>) source = Patches::kImage;
    Loader<A, Config::kTransposedA, Patches> a{operands[source], corner};
    Loader<typename Config::B, Config::kTransposedB> b{operands[kB],
                                                       {corner.outer, corner.inner, corner.column}};
    // Each warp takes a 32x32 quarter, as 2x4 atoms.
    int const warp = threadIdx.x / 32;
    auto const row = [warp](int atom) { return warp / 2 * 32 + atom / 4 * 16; };
    auto const column = [warp](int atom) { return warp % 2 * 32 + atom % 4 * 8; };
    Accumulator sums[8][4] = {};
    ScalesFor<Config, 2> const scales{operands, moved(corner, row(0), 0)};

    a.load(first_k, last_k), b.load(first_k, last_k);
    for (int k = first_k; k < last_k; k += kTileK) {
      a.store(shared.a), b.store(shared.b);
      __syncthreads();
      a.load(k + kTileK, last_k), b.load(k + kTileK, last_k);
      auto const own_scales = scales.load(k);
#pragma unroll
      for (int atom = 0; atom < 8; ++atom) {
        Accumulator part[4] = {};
        multiply(Config::kScalesBlocks ? part : sums[atom], shared, row(atom), column(atom));
#pragma unroll
        for (int i = 0; Config::kScalesBlocks && i < 4; ++i)
          sums[atom][i] += own_scales.apply(part[i], atom / 4, i / 2);
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      int const down = row(i / 4) + lane_row(i % 4 / 2);
      tile[down * Pitch + column(i / 4) + lane_column() + i % 2] = sums[i / 4][i % 4];
    }
  }
};

template <class Config, class Tree>
using AnyGemm = TiledGemm<Config, Tree, AnyMainLoop<Config>>;

}  // namespace tvm_cutlass
