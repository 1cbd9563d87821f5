// A main loop for weights of 8 or 4 bits, which stay packed until they are in registers.
//
// B is [K, N]. Read as 16-bit elements and transposed by ldmatrix, it gives each lane two rows of a
// few neighbouring columns in one register. A shift and a mask then make a B operand of each of
// those columns, so the atoms of a strip take turns at its columns.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <numeric>

#include "kernels/common/mma_sync.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/gemm/tiled.cuh"

namespace tvm_cutlass {

template <class Config>
struct QuantizedMainLoop {
  using T = typename Config::A;
  static constexpr bool kIsHalf = std::is_same_v<T, half_t>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
  static constexpr int kScales = 2;  // The operand's number, if there are groups.
  static constexpr int kBits = Config::kBits, kGroup = Config::kGroup, kStages = Config::kStages;
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kTileK = Config::kTileK;
  static constexpr int kWarpM = Config::kWarpM, kWarpN = Config::kWarpN, kWarpsN = kTileN / kWarpN;
  static constexpr int kThreads = kTileM / kWarpM * kWarpsN * 32;
  static constexpr int kPerByte = 8 / kBits, kAtomsPerStrip = 2 * kPerByte;
  static constexpr int kStrip = 16 * kPerByte;  // The columns in one row of ldmatrix.
  static constexpr int kScaleDepth = std::gcd(kGroup, kTileK);
  using Sums = float[kWarpM / 16][kWarpN / 8][4];

  // Rows are padded, so that the eight which ldmatrix reads lie in different banks.
  struct alignas(16) Stage {
    T a[kTileM][kTileK + 8];
    uint8_t b[kTileK][kTileN / kPerByte + 16];
    T scales[kTileK / kScaleDepth][kTileN];
  };
  using Shared = Stage[kStages];

  static bool takes(Operand const* operands) {
    Operand const &a = operands[kA], &b = operands[kB];
    return !Config::kIsAligned ||
           (a.size[kColumn] % 8 == 0 && is_aligned(a, kColumn, sizeof(T), 16) &&
            b.size[kRow] % kStrip == 0 && reinterpret_cast<uintptr_t>(b.data) % 16 == 0 &&
            (kGroup == 0 || is_aligned(operands[kScales], kColumn, sizeof(T), 16)));
  }

  // Starts copying `Width` elements to each row of a tile. Zeros fill whatever is past an edge, and
  // nothing is read there.
  template <int Width, class Element, int Rows, int Pitch, class RowAt>
  __device__ static void copy(Element (&tile)[Rows][Pitch], int rows, int columns, RowAt row_at) {
    constexpr int kStep = Config::kIsAligned ? 16 / sizeof(Element) : 1;
    for_each_vector<Rows, Width, kStep, kThreads>([&](int row, int column) {
      bool const is_inside = row < rows && column < columns;
      if constexpr (Config::kIsAligned) {
        cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(
            &tile[row][column], row_at(row) + column, is_inside);
      } else {
        tile[row][column] = is_inside ? row_at(row)[column] : Element(0);
      }
    });
  }

  __device__ static void request_rows(Stage& stage, Operand const& a, Position corner, int k,
                                      int last_k) {
    copy<kTileK>(stage.a, a.size[kRow] - corner.row, last_k - k,
                 [&](int row) { return row_start<T>(a, corner) + row * a.stride[kRow] + k; });
  }

  __device__ static void request_weights(Stage& stage, Operand const* operands, Position corner,
                                         int k, int last_k) {
    int const n = operands[kB].size[kRow], columns = n - corner.column, depth = last_k - k;
    int64_t const pitch = unsigned(n) / kPerByte;
    auto const* first = static_cast<uint8_t const*>(operands[kB].data) + corner.column / kPerByte;
    copy<kTileN / kPerByte>(stage.b, depth, columns / kPerByte,
                            [&](int row) { return first + row * pitch + k * pitch; });
    if constexpr (kGroup > 0) {
      copy<kTileN>(stage.scales, ceil_div(depth, kScaleDepth), columns, [&](int row) {
        return row_start<T>(operands[kScales], {0, 0, (k + row * kScaleDepth) / kGroup, 0}) +
               corner.column;
      });
    }
  }

  // `(word & Mask) ^ Flips`. Given two constants, the compiler would take two instructions.
  template <uint32_t Mask, uint32_t Flips>
  __device__ static Pair bits_of(uint32_t word) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "n"(Mask), "n"(Flips));
    return bit_cast<Pair>(word);
  }

  // The signed value at place `index` in each half of a word. Set into the mantissa of a power of
  // two whose last place is 1, its bits are added to that, so a subtraction gives the value.
  __device__ static Pair decode(uint32_t word, int index) {
    constexpr uint32_t kBoth = 0x10001, kSign = kBoth << (kBits - 1), kLow = kSign - kBoth;
    constexpr uint32_t kPower = kBoth * (kIsHalf ? 0x6400 : 0x4300);
    if constexpr (kIsHalf && kBits == 4) {
      // fp16's mantissa holds two values, so the upper one needs a product and no shift.
      if (index % 2) {
        Pair const biased =
            bits_of<(kLow | kSign) << 4, kPower | kSign << 4>(word >> index / 2 * 8);
        return __hfma2(biased, __float2half2_rn(1.0f / 16), __float2half2_rn(-(1024 / 16 + 8)));
      }
    }
    word >>= index * kBits;
    if constexpr (kIsHalf || kBits == 4) {
      return __hsub2(bits_of<kLow | kSign, kPower | kSign>(word), bit_cast<Pair>(kPower | kSign));
    } else {
      // bf16's mantissa has no room for an eighth bit, so the sign goes to the other operand.
      return __hsub2(bits_of<kLow, kPower>(word), bits_of<kSign, kPower>(word));
    }
  }

  __device__ static void multiply(Sums& sums, Stage const& stage, int top, int left) {
    int const lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kTileK; k += 32) {
      cutlass::Array<uint32_t, 4> a[kWarpM / 16][2];
#pragma unroll
      for (int i = 0; i < kWarpM / 8; ++i)
        a[i / 2][i % 2] =
            load_matrices(&stage.a[top + i / 2 * 16 + lane % 16][k + i % 2 * 16 + lane / 16 * 8]);
#pragma unroll
      for (int strip = 0; strip < kWarpN / kStrip; ++strip) {
        int const column = left + strip * kStrip;
        auto const words =
            load_matrices<cutlass::layout::ColumnMajor>(&stage.b[k + lane][column / kPerByte]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          T const* scales = stage.scales[(k + half * 16) / kScaleDepth] + column;
          auto const own = load_pack<kAtomsPerStrip>(scales + lane_row() * kAtomsPerStrip);
#pragma unroll
          for (int atom = 0; atom < kAtomsPerStrip; ++atom) {
            uint32_t b[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
              Pair pair = decode(words[half * 2 + i], atom);
              if constexpr (kGroup > 0)
                pair = __hmul2(pair, bit_cast<Pair>(Pack<T, 2>{own[atom], own[atom]}));
              b[i] = bit_cast<uint32_t>(pair);
            }
#pragma unroll
            for (int m = 0; m < kWarpM / 16; ++m)
              mma_sync<T>(sums[m][strip * kAtomsPerStrip + atom], a[m][half].data(), b);
          }
        }
      }
    }
  }

  template <int Pitch>
  __device__ static void run(Operand const* operands, Position corner, int first_k, int last_k,
                             Shared& stages, float* tile) {
    int const warp = threadIdx.x / 32, top = warp / kWarpsN * kWarpM,
              left = warp % kWarpsN * kWarpN;
    int const steps = ceil_div(last_k - first_k, kTileK);
    auto const k_of = [&](int step) { return first_k + step * kTileK; };
    // Weights start on their way while the previous kernel is still running.
    if (!operands[kB].is_early || (kGroup > 0 && !operands[kScales].is_early))
      grid_dependency_wait();
#pragma unroll 1
    for (int step = 0; step < min(kStages - 1, steps); ++step)
      request_weights(stages[step], operands, corner, k_of(step), last_k);
    grid_dependency_wait();
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) {
      if (step < steps) request_rows(stages[step], operands[kA], corner, k_of(step), last_k);
      cutlass::arch::cp_async_fence();
    }

    Sums sums = {};
#pragma unroll 1
    for (int step = 0, stage = 0, spare = kStages - 1; step < steps; ++step) {
      cutlass::arch::cp_async_wait<kStages - 2>();
      __syncthreads();
      if (int const next = step + kStages - 1; next < steps) {
        request_weights(stages[spare], operands, corner, k_of(next), last_k);
        request_rows(stages[spare], operands[kA], corner, k_of(next), last_k);
      }
      cutlass::arch::cp_async_fence();
      multiply(sums, stages[stage], top, left);
      spare = stage, stage = stage + 1 < kStages ? stage + 1 : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpM * kWarpN / 32; ++i) {
      int const m = i / (kWarpN / 2), atom = i / 4 % (kWarpN / 8);
      int const column = atom / kAtomsPerStrip * kStrip + (lane_column() + i % 2) * kAtomsPerStrip +
                         atom % kAtomsPerStrip;
      tile[(top + m * 16 + lane_row(i % 4 / 2)) * Pitch + left + column] = sums[m][atom][i % 4];
    }
  }
};

template <class Config, class Tree>
using QuantizedGemm = TiledGemm<Config, Tree, QuantizedMainLoop<Config>, true>;

}  // namespace tvm_cutlass
