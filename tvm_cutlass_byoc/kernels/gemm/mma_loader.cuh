// Fills the stages of the mma.sync GEMM. A loader serves one operand for one tile, by cp.async.
#pragma once

#include "kernels/common/cp_async.cuh"
#include "kernels/convolution/windows.cuh"
#include "kernels/gemm/mma_pipeline.cuh"

namespace tvm_cutlass {

// A thread copies one chunk of a row in each pass down the tile.
template <class Config, int Rows>
struct Passes {
  using Tiling = MmaTiling<Config>;
  static constexpr int kPassRows = Tiling::kThreads / Tiling::kChunks;
  static constexpr int kPasses = ceil_div(Rows, kPassRows);

  __device__ static int own_row() { return threadIdx.x / Tiling::kChunks; }
  __device__ static int own_k() {
    return threadIdx.x % Tiling::kChunks * (16 / sizeof(typename Config::A));
  }

  // Calls `copy(pass, destination)` for one of `parts` shares of the passes.
  template <class Copy>
  __device__ static void each(uint8_t* tile, int part, int parts, Copy copy) {
    tile += Tiling::offset(own_row(), threadIdx.x % Tiling::kChunks);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      bool const has_row = Rows % kPassRows == 0 || own_row() + pass * kPassRows < Rows;
      if (pass * parts / kPasses == part && has_row)
        copy(pass, tile + pass * kPassRows * Tiling::kRowBytes);
    }
  }
};

// Loads a matrix that lies along K.
template <class Config, GemmOperand Which>
struct RowLoader : Passes<Config, Which == kA ? Config::kTileM : Config::kTileN> {
  using T = typename Config::A;
  using RowLoader::Passes::each, RowLoader::Passes::own_k, RowLoader::Passes::own_row;

  T const* first;
  int64_t pitch;
  int rows;  // From this thread's first one to the edge.

  __device__ RowLoader(Operand const* operands, Position tile, int size) {
    int const row = (Which == kA ? tile.row : tile.column) + source_of(own_row());
    first = row_start<T>(operands[Which], {tile.outer, tile.inner, row, 0}) + own_k();
    pitch = operands[Which].stride[kRow], rows = size - row;
  }

  __device__ void load(uint8_t* tile, int k, int last_k, int part = 0, int parts = 1) const {
    int const reach = own_k() < last_k - k ? rows : 0;
    each(tile, part, parts, [&](int pass, uint8_t* to) {
      int const row = source_of(pass * this->kPassRows);
      copy_16_bytes(to, first + k + row * pitch, row < reach);
    });
  }

 private:
  // B's rows are shuffled, so that each lane's sums are runs of `kRun` neighbouring results. Only
  // the bits of a row's number move, so this distributes over a thread's row and a pass's.
  __device__ static int source_of(unsigned row) {
    if constexpr (Which == kA) return row;
    constexpr int kRun = Config::kRun, kPerResult = kColumnsPerResult<Config>;
    unsigned const atom = row / 8, value = atom / kPerResult * 2 + row % 2;
    unsigned const result = value / kRun * 4 * kRun + row % 8 / 2 * kRun + value % kRun;
    return (result / kPairedRun * kPerResult + atom % kPerResult) * kPairedRun +
           result % kPairedRun;
  }
};

// Loads a convolution's patches as A, with zeros as its padding, or the rows that a sort picks.
template <class Config>
struct WindowLoader : Passes<Config, Config::kTileM> {
  using Base = Passes<Config, Config::kTileM>;
  using Patches = typename Config::Patches;

  Operand const* image;
  int group;
  Pixel corners[Base::kPasses];

  __device__ WindowLoader(Operand const* operands, Position tile, int)
      : image(operands + Patches::kImage), group(tile.inner) {
#pragma unroll
    for (int pass = 0; pass < Base::kPasses; ++pass)
      corners[pass] = Patches::corner(*image, tile.row + Base::own_row() + pass * Base::kPassRows);
  }

  __device__ void load(uint8_t* tile, int k, int last_k, int part = 0, int parts = 1) const {
    k += Base::own_k();
    Base::each(tile, part, parts, [&](int pass, uint8_t* to) {
      auto* from = Patches::template element<typename Config::A>(*image, corners[pass], group, k);
      copy_16_bytes(to, from, from && k < last_k);
    });
  }
};

}  // namespace tvm_cutlass
