// Loads a convolution's patches with TMA's im2col mode, for Hopper's GEMM.
//
// One step of its main loop takes a run of channels at one element of the window. Past the last
// channel TMA gives zeros, which cancel the weights of the next element that B's tile then holds.
#pragma once

#include "kernels/common/tma.cuh"
#include "kernels/convolution/windows.cuh"

namespace tvm_cutlass {

template <class Patches, int TileK>
struct TmaPatches {
  using Down = typename Patches::Down;
  using Across = typename Patches::Across;
  // With no padding at its sides, a row of the window is contiguous. It then counts as one pixel,
  // which overlaps its neighbours, so that a few channels still fill a step.
  static constexpr bool kJoinsRow = Patches::kGroups == 1 && Across::kBefore == 0 &&
                                    Across::kAfter == 0 && Across::kDilation == 1;
  static constexpr int kJoined = kJoinsRow ? Across::kSize : 1;
  static constexpr int kChannels = Patches::kChannels * kJoined, kColumns = Across::kSize / kJoined;
  static constexpr int kRuns = ceil_div(kChannels, TileK), kSteps = Down::kSize * kColumns * kRuns;

  // Where a step starts in B. A split K may make steps past the end, which read zeros.
  __device__ static int k_of(unsigned step) {
    return step / kRuns * kChannels + step % kRuns * TileK;
  }

  static cudaError_t describe(TensorMap& map, Operand image, int element_bytes, int rows) {
    image.size[kImageC] *= kJoined, image.size[kImageW] -= kJoined - 1;
    int const lower[] = {-Across::kBefore, -Down::kBefore};
    int const upper[] = {Across::kAfter - (kColumns - 1) * Across::kDilation,
                         Down::kAfter - (Down::kSpan - 1)};
    cuuint32_t const steps[] = {1, Across::kStride, Down::kStride, 1};
    return map.describe_im2col(image, element_bytes, TileK, rows, lower, upper, steps);
  }

  // As `TensorMap::load`, for the rows that start with the window at `corner`.
  __device__ static void load(TensorMap const& map, void* to, Barrier& barrier, Pixel corner,
                              int group, unsigned step, uint16_t blocks) {
    bool const is_past_the_end = step >= kSteps;
    unsigned const tap = is_past_the_end ? 0 : step / kRuns;
    int const channel = is_past_the_end ? Patches::kGroups * kRuns * TileK
                                        : group * kChannels + step % kRuns * TileK;
    uint16_t const right = tap % kColumns * Across::kDilation;
    uint16_t const down = tap / kColumns * Down::kDilation;
    auto* word = reinterpret_cast<uint64_t*>(&barrier);
    if (blocks) {
      cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D::copy(&map.map, word, blocks, to, channel, corner.x,
                                                    corner.y, corner.image, right, down);
    } else {
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map.map, word, to, channel, corner.x, corner.y,
                                          corner.image, right, down);
    }
  }
};

}  // namespace tvm_cutlass
