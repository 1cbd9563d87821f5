// Windows that slide over an image, whose axes are the batch, the height, the width and the
// channels.
#pragma once

#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

enum ImageAxis { kImageN, kImageH, kImageW, kImageC };

// How a window moves along one axis. `Before` and `After` are its padding.
template <int Size, int Stride, int Before, int After, int Dilation>
struct Sliding {
  static constexpr int kSize = Size, kStride = Stride, kBefore = Before, kAfter = After;
  static constexpr int kDilation = Dilation, kSpan = Dilation * (Size - 1) + 1;

  // At least 1, so that it can divide. A call with no results launches nothing.
  __host__ __device__ static unsigned positions(int length) {
    int const reach = length + Before + After - kSpan;
    return reach > 0 ? reach / Stride + 1 : 1;
  }
  __device__ static int start(int position) { return position * Stride - Before; }
};

struct Pixel {
  int image, y, x;
};

__device__ inline bool is_inside(Operand const& image, Pixel at) {
  return at.image < int(image.size[kImageN]) && unsigned(at.y) < unsigned(image.size[kImageH]) &&
         unsigned(at.x) < unsigned(image.size[kImageW]);
}

// The matrix of patches, which is the A of an implicit GEMM. It has a row for each position of the
// window. A row runs over the window's rows, then its columns, then one group's `Channels`.
template <int Image, int Groups, int Channels, class AlongHeight, class AlongWidth>
struct Im2col {
  using Down = AlongHeight;
  using Across = AlongWidth;
  static constexpr int kImage = Image, kGroups = Groups, kChannels = Channels;

  // The upper left pixel of a row's window.
  __device__ static Pixel corner(Operand const& image, unsigned row) {
    unsigned const tall = Down::positions(image.size[kImageH]);
    unsigned const wide = Across::positions(image.size[kImageW]), line = row / wide;
    return {int(line / tall), Down::start(line % tall), Across::start(row % wide)};
  }

  // Null in the padding, and past the last row.
  template <class T>
  __device__ static T const* element(Operand const& image, Pixel corner, int group, unsigned k) {
    unsigned const tap = k / Channels;
    Pixel const at{corner.image, corner.y + int(tap / Across::kSize) * Down::kDilation,
                   corner.x + int(tap % Across::kSize) * Across::kDilation};
    T const* pixel = row_start<T>(image, {at.image, at.y, at.x});
    return is_inside(image, at) ? pixel + group * Channels + k % Channels : nullptr;
  }
};

// The A of a mixture's first layer, whose patches are rows of a table. The operand after the table
// holds each row's number there. No number reads outside the table.
template <int Table>
struct PickedRows {
  static constexpr int kImage = Table;

  __device__ static Pixel corner(Operand const& table, unsigned row) {
    Operand const& numbers = (&table)[1];
    if (row >= numbers.size[kRow]) return {-1};
    int const number = *row_start<int>(numbers, {0, 0, int(row), 0});
    return {min(max(number, 0), int(table.size[kRow]) - 1)};
  }

  template <class T>
  __device__ static T const* element(Operand const& table, Pixel corner, int, unsigned k) {
    return corner.image < 0 ? nullptr : row_start<T>(table, {0, 0, corner.image, 0}) + k;
  }
};

}  // namespace tvm_cutlass
