// A depthwise convolution or a pool. A thread takes a few channels of a strip of neighbouring
// results, and loads each pixel that they share once.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/convolution/windows.cuh"

namespace tvm_cutlass {

enum class Reduction { kSum, kMax, kMean };  // A sum is weighted by a filter.

template <class Config, class Tree>
struct Depthwise {
  using T = typename Config::Element;
  using Down = typename Config::Down;
  using Across = typename Config::Across;
  using Values = Pack<float, Config::kVector>;
  using Shared = char;
  enum { kImage, kFilter };
  static constexpr int kVector = Config::kVector, kStrip = Config::kStrip;
  static constexpr int kThreads = 128, kBlocksPerSm = 1;
  static constexpr bool kIsMax = Config::kReduction == Reduction::kMax;
  static constexpr bool kHasFilter = Config::kReduction == Reduction::kSum;
  // A larger window is walked in a loop, and shares no loads.
  static constexpr bool kUnrolls = Across::kSpan <= 16;

  struct Params {
    Operands<Config::kOperands> operands;
    unsigned vectors, strips, tall, wide, lines;
  };

  __device__ static Values filled(float value) {
    Values values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = value;
    return values;
  }

  __device__ static Values load_tap(Operand const& filter, int tap, int channel) {
    if constexpr (!kHasFilter) return filled(1);
    T const* first = row_start<T>(filter, {0, 0, tap}) + channel * filter.stride[kColumn];
    return convert<float>(load_pack<kVector>(first));
  }

  __device__ static void accumulate(Values& total, Values const& pixel, Values const& tap) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if constexpr (kIsMax) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(total[i]) : "f"(pixel[i]));
      } else {
        total[i] = fmaf(pixel[i], tap[i], total[i]);
      }
    }
  }

  // Adds one row of the window. `line` is that row of the image, at this thread's channels.
  __device__ static void add_row(Values (&totals)[kStrip], Operand const* operands, T const* line,
                                 int first_x, int first_tap, int channel) {
    int const width = operands[kImage].size[kImageW], step = operands[kImage].stride[kImageW];
    auto const load = [&](int x) {
      return unsigned(x) < unsigned(width)
                 ? convert<float>(load_pack<kVector>(line + int64_t(x) * step))
                 : filled(kIsMax ? -INFINITY : 0);
    };
    if constexpr (kUnrolls) {
      Values pixels[(kStrip - 1) * Across::kStride + Across::kSpan];
#pragma unroll
      for (int x = 0; x < int(sizeof(pixels) / sizeof(Values)); ++x) pixels[x] = load(first_x + x);
#pragma unroll
      for (int column = 0; column < Across::kSize; ++column) {
        Values const tap = load_tap(operands[kFilter], first_tap + column, channel);
#pragma unroll
        for (int i = 0; i < kStrip; ++i)
          accumulate(totals[i], pixels[i * Across::kStride + column * Across::kDilation], tap);
      }
    } else {
#pragma unroll 2
      for (int column = 0; column < Across::kSize; ++column) {
        Values const tap = load_tap(operands[kFilter], first_tap + column, channel);
#pragma unroll
        for (int i = 0; i < kStrip; ++i)
          accumulate(totals[i], load(first_x + i * Across::kStride + column * Across::kDilation),
                     tap);
      }
    }
  }

  __device__ static void run(Params const& params, Shared&) {
    Operand const* operands = params.operands.all;
    Operand const& image = operands[kImage];
    unsigned const thread = blockIdx.x * kThreads + threadIdx.x, strip = thread / params.vectors;
    unsigned const line = strip / params.strips, first = strip % params.strips * kStrip;
    int const channel = thread % params.vectors * kVector;
    grid_dependency_wait();
    if (line >= params.lines) return;

    Values totals[kStrip];
#pragma unroll
    for (Values& total : totals) total = filled(kIsMax ? -INFINITY : 0);
    constexpr int kRowsAtOnce = Down::kSize * Across::kSize <= 9 ? Down::kSize : 1;
#pragma unroll kRowsAtOnce
    for (int row = 0; row < Down::kSize; ++row) {
      int const y = Down::start(line % params.tall) + row * Down::kDilation;
      if (unsigned(y) >= unsigned(image.size[kImageH])) continue;
      T const* pixels = row_start<T>(image, {int(line / params.tall), y}) + channel;
      add_row(totals, operands, pixels, Across::start(first), row * Across::kSize, channel);
    }
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      if constexpr (Config::kReduction == Reduction::kMean) {
#pragma unroll
        for (float& total : totals[i].values) total /= Down::kSize * Across::kSize;
      }
      int64_t const pixel = int64_t(line) * params.wide + first + i;
      if (first + i < params.wide && pixel < operands[Config::kOutput].size[kRow])
        Evaluator<Tree>::run(operands, {0, 0, int(pixel), channel}, totals[i]);
    }
  }

  static cudaError_t launch(Call const& call) {
    Operand const& image = call.operands[kImage];
    unsigned const tall = Down::positions(image.size[kImageH]);
    unsigned const wide = Across::positions(image.size[kImageW]), strips = ceil_div(wide, kStrip);
    int64_t const vectors = image.size[kImageC] / kVector, lines = image.size[kImageN] * tall;
    auto const allows = [](Operand const& operand) {
      return kVector == 1 || is_aligned(operand, kColumn, sizeof(T), kVector * sizeof(T));
    };
    if (image.size[kImageC] % kVector || !allows(image) ||
        (kHasFilter && !allows(call.operands[kFilter])) ||
        !Evaluator<Tree>::allows(call.operands, kVector) || lines * wide > INT_MAX ||
        lines * strips * vectors > UINT_MAX - kThreads) {
      return kDeclined;
    }
    Params const params{
        Operands<Config::kOperands>(call), unsigned(vectors), strips, tall, wide, unsigned(lines)};
    return Launcher<Depthwise>::launch(ceil_div(lines * strips * vectors, kThreads), call.stream,
                                       params);
  }
};

}  // namespace tvm_cutlass
