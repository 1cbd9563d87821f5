// Gives CUTLASS's multistage main loop a convolution's patches as its A.
#pragma once

#include <cutlass/gemm/threadblock/mma_multistage.h>

#include "kernels/convolution/windows.cuh"

namespace tvm_cutlass {

// Visits the elements that `Dense`, CUTLASS's iterator over a row-major matrix, would visit.
template <class Dense, class Patches, int TileK>
class PatchIterator {
 public:
  using Element = typename Dense::Element;
  using Layout = typename Dense::Layout;
  using ThreadMap = typename Dense::ThreadMap;
  using AccessType = typename Dense::AccessType;
  static constexpr int kAccessesPerVector = Dense::kAccessesPerVector;

  // As in CUTLASS's iterator over B, the first tile is the one that K does not fill.
  __device__ PatchIterator(Operand const& image, Position corner, int first_k, int last_k)
      : image_(image), group_(corner.inner), first_(first_k) {
    auto const own = ThreadMap::initial_offset(threadIdx.x);
    end_ = first_k + (last_k - first_k - 1) % TileK + 1, own_k_ = own.contiguous();
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      corners_[i] = Patches::corner(image, corner.row + own.strided() + i * Delta::kStrided);
  }

  __device__ void add_tile_offset(cutlass::MatrixCoord) { first_ = end_, end_ += TileK; }
  __device__ void clear_mask(bool enable = true) { is_cleared_ |= enable; }
  __device__ void set_iteration_index(int index) { index_ = index; }
  __device__ PatchIterator& operator++() { return ++index_, *this; }
  __device__ bool valid() const { return !is_cleared_ && k() < end_ && element(); }
  __device__ AccessType const* get() const {
    return reinterpret_cast<AccessType const*>(valid() ? element() : image_.data);
  }

 private:
  using Delta = typename ThreadMap::Delta;
  static constexpr int kRows = ThreadMap::Iterations::kStrided;
  static constexpr int kInARow = ThreadMap::Iterations::kContiguous * kAccessesPerVector;

  __device__ int k() const {
    return first_ + own_k_ + index_ % kInARow / kAccessesPerVector * Delta::kContiguous +
           index_ % kAccessesPerVector * AccessType::kElements;
  }
  __device__ Element const* element() const {
    return Patches::template element<Element>(image_, corners_[index_ / kInARow], group_, k());
  }

  Operand const& image_;
  Pixel corners_[kRows];
  int group_, first_, end_, own_k_, index_ = 0;
  bool is_cleared_ = false;
};

// `Mma` with that iterator. It must write zeros where it loads nothing, since that is the padding.
template <class Mma, class Patches>
struct OverPatches {
  using Shape = typename Mma::Shape;
  using Type = cutlass::gemm::threadblock::MmaMultistage<
      Shape, PatchIterator<typename Mma::IteratorA, Patches, Shape::kK>,
      typename Mma::SmemIteratorA, Mma::kCacheOpA, typename Mma::IteratorB,
      typename Mma::SmemIteratorB, Mma::kCacheOpB, typename Mma::ElementC, typename Mma::LayoutC,
      typename Mma::Policy, Mma::kStages, cutlass::gemm::SharedMemoryClearOption::kZfill>;
};

template <class Mma>
struct OverPatches<Mma, void> {
  using Type = Mma;
};

}  // namespace tvm_cutlass
