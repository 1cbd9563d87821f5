// A depthwise convolution or a pool. A thread takes a few channels of a strip of neighbouring
// results, and loads each pixel that they share once. A block takes strips that lie one below the
// other, so that the rows which those share come from L1.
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
  static constexpr int kThreads = 128, kBlocksPerSm = 4;
  static constexpr bool kPrefersL1 = true;
  static constexpr int kRunBytes = 256;  // Neighbouring threads read this much of one pixel.
  static constexpr bool kIsMax = Config::kReduction == Reduction::kMax;
  static constexpr bool kHasFilter = Config::kReduction == Reduction::kSum;
  // A larger window is walked in a loop, and shares no loads.
  static constexpr bool kUnrolls = Across::kSpan <= 16;

  struct Params {
    Operands<Config::kOperands> operands;
    unsigned run_vectors, runs, strips, tall, wide;
  };

  __device__ static Values filled(float value) {
    Values values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = value;
    return values;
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
    // Only the load is conditional. A branch round more would keep the loads from overlapping.
    auto const load = [&](int x) {
      using Raw = Words<Pack<T, kVector>>;
      Raw raw = bit_cast<Raw>(convert<T>(filled(kIsMax ? -INFINITY : 0)));
      auto const* pixel = reinterpret_cast<Raw const*>(line + int(unsigned(x) * step));
      if (unsigned(x) < unsigned(width)) raw = *pixel;
      return convert<float>(bit_cast<Pack<T, kVector>>(raw));
    };
    auto const load_tap = [&](int column) {
      if constexpr (!kHasFilter) return filled(1);
      Operand const& filter = operands[kFilter];
      T const* first = static_cast<T const*>(filter.data) + channel * filter.stride[kColumn];
      return convert<float>(
          load_pack<kVector>(first + (first_tap + column) * int(filter.stride[kRow])));
    };
    if constexpr (kUnrolls) {
      Values pixels[(kStrip - 1) * Across::kStride + Across::kSpan];
#pragma unroll
      for (int x = 0; x < int(sizeof(pixels) / sizeof(Values)); ++x) pixels[x] = load(first_x + x);
#pragma unroll
      for (int column = 0; column < Across::kSize; ++column) {
        Values const tap = load_tap(column);
#pragma unroll
        for (int i = 0; i < kStrip; ++i)
          accumulate(totals[i], pixels[i * Across::kStride + column * Across::kDilation], tap);
      }
    } else {
#pragma unroll 2
      for (int column = 0; column < Across::kSize; ++column) {
        Values const tap = load_tap(column);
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
    unsigned rest = blockIdx.x * kThreads + threadIdx.x;
    auto const digit = [&](unsigned base) {
      unsigned const value = rest % base;
      return rest /= base, value;
    };
    unsigned const vector = digit(params.run_vectors), top = digit(params.tall);
    unsigned const first = digit(params.strips) * kStrip, run = digit(params.runs), batch = rest;
    int const channel = (run * params.run_vectors + vector) * kVector;
    grid_dependency_wait();
    if (batch >= image.size[kImageN]) return;

    Values totals[kStrip];
#pragma unroll
    for (Values& total : totals) total = filled(kIsMax ? -INFINITY : 0);
    constexpr int kRowsAtOnce = Down::kSize * Across::kSize <= 9 ? Down::kSize : 1;
#pragma unroll kRowsAtOnce
    for (int row = 0; row < Down::kSize; ++row) {
      int const y = Down::start(top) + row * Down::kDilation;
      if (unsigned(y) >= unsigned(image.size[kImageH])) continue;
      T const* pixels = row_start<T>(image, {int(batch), y}) + channel;
      add_row(totals, operands, pixels, Across::start(first), row * Across::kSize, channel);
    }
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      if constexpr (Config::kReduction == Reduction::kMean) {
#pragma unroll
        for (float& total : totals[i].values) total /= Down::kSize * Across::kSize;
      }
      int64_t const pixel = (int64_t(batch) * params.tall + top) * params.wide + first + i;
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
        lines * strips * vectors > UINT_MAX - kThreads ||
        image.size[kImageW] * image.stride[kImageW] > INT_MAX) {
      return kDeclined;
    }
    unsigned run = std::min<int64_t>(kRunBytes / sizeof(T) / kVector, vectors);
    while (vectors % run) ++run;
    Params const params{
        Operands<Config::kOperands>(call), run, unsigned(vectors / run), strips, tall, wide};
    return Launcher<Depthwise>::launch(ceil_div(lines * strips * vectors, kThreads), call.stream,
                                       params);
  }
};

}  // namespace tvm_cutlass
