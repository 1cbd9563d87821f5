// A convolution as Hopper's GEMM, whose A is loaded by TMA's im2col mode.
//
// One step of the main loop takes a run of channels at one element of the window. Past the last
// channel TMA gives zeros, which cancel the weights of the next element that B's tile then holds.
#pragma once

#include "kernels/convolution/windows.cuh"
#include "kernels/gemm/hopper.cuh"

namespace tvm_cutlass {

template <class Config>
struct PatchLoader : SharedTile<Config, kA> {
  using SharedTile<Config, kA>::kPartRows;
  using Patches = typename Config::Patches;
  using Down = typename Patches::Down;
  using Across = typename Patches::Across;
  static constexpr int kTileK = HopperTiling<Config>::kTileK;
  // With no padding at its sides, a row of the window is contiguous. It then counts as one pixel,
  // which overlaps its neighbours, so that a few channels still fill a step.
  static constexpr bool kJoinsRow = Patches::kGroups == 1 && Across::kBefore == 0 &&
                                    Across::kAfter == 0 && Across::kDilation == 1;
  static constexpr int kJoined = kJoinsRow ? Across::kSize : 1;
  static constexpr int kChannels = Patches::kChannels * kJoined, kColumns = Across::kSize / kJoined;
  static constexpr int kRuns = ceil_div(kChannels, kTileK), kSteps = Down::kSize * kColumns * kRuns;

  TensorMap const& map;
  int group, part, rows;
  Pixel corner;  // The window of this block's first row starts here.

  __device__ PatchLoader(OperandMaps const& maps, Problem const& problem, Operand const* operands,
                         Position tile, int part)
      : map(maps.whole[kA]),
        group(tile.inner),
        part(part),
        rows(box_rows(problem)),
        corner(Patches::corner(operands[Patches::kImage], tile.row + part * kPartRows)) {}

  // A split K may make steps past the end, which read zeros.
  __device__ static int depth(Problem const&) { return ceil_div(kSteps, Config::kSplitK); }
  __device__ static int k_of(unsigned step) {
    return step / kRuns * kChannels + step % kRuns * kTileK;
  }

  __device__ static void prefetch_descriptions(OperandMaps const& maps, Problem const&) {
    maps.whole[kA].prefetch_description();
  }

  __device__ void load(uint8_t* to, Barrier& landed, unsigned step, int, uint16_t peers) const {
    to += part * kPartRows * kTileRowBytes;
    bool const is_past_the_end = step >= kSteps;
    unsigned const tap = is_past_the_end ? 0 : step / kRuns;
    int const channel = is_past_the_end ? Patches::kGroups * kRuns * kTileK
                                        : group * kChannels + step % kRuns * kTileK;
    uint16_t const right = tap % kColumns * Across::kDilation;
    uint16_t const down = tap / kColumns * Down::kDilation;
    auto* word = reinterpret_cast<uint64_t*>(&landed);
    if (peers) {
      cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D::copy(&map.map, word, peers, to, channel, corner.x,
                                                    corner.y, corner.image, right, down);
    } else {
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map.map, word, to, channel, corner.x, corner.y,
                                          corner.image, right, down);
    }
  }

  static cudaError_t describe(OperandMaps& maps, Call const& call, Problem const& problem) {
    Operand image = call.operands[Patches::kImage];
    image.size[kImageC] *= kJoined, image.size[kImageW] -= kJoined - 1;
    int const lower[] = {-Across::kBefore, -Down::kBefore};
    int const upper[] = {Across::kAfter - (kColumns - 1) * Across::kDilation,
                         Down::kAfter - (Down::kSpan - 1)};
    cuuint32_t const steps[] = {1, Across::kStride, Down::kStride, 1};
    return maps.whole[kA].describe_im2col(image, HopperTiling<Config>::kElementBytes, kTileK,
                                          box_rows(problem) / Config::kClusterN, lower, upper,
                                          steps);
  }

 private:
  // Patches have no box for an edge, but a lone tile's can be short.
  __host__ __device__ static int box_rows(Problem const& problem) {
    return Config::kClusterN == 1 && problem.m < Config::kTileM ? problem.m : Config::kTileM;
  }
};

template <class Config>
struct ConvolutionParts : HopperGemmParts<Config> {
  using LoaderA = PatchLoader<Config>;
};

template <class Config, class Tree>
using HopperConvolution = HopperGemm<Config, Tree, ConvolutionParts<Config>>;

}  // namespace tvm_cutlass
