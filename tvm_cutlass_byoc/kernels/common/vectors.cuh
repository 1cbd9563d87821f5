// How the threads of a block share out a tile that they copy.
#pragma once

namespace tvm_cutlass {

// Calls `visit(row, column)` for this thread's vectors, of `Step` elements each.
template <int Rows, int Width, int Step, int Threads, class Visit>
__device__ void for_each_vector(Visit visit) {
  constexpr unsigned kPerRow = Width / Step, kCount = Rows * kPerRow;
#pragma unroll(Step > 1 ? 16 : 1)
  for (unsigned first = 0; first < kCount; first += Threads) {
    if constexpr (Threads % kPerRow == 0 && kCount % Threads == 0) {
      // The column never changes, so the compiler steps addresses by a constant.
      visit(first / kPerRow + threadIdx.x / kPerRow, threadIdx.x % kPerRow * Step);
    } else if (unsigned const i = first + threadIdx.x; i < kCount) {
      visit(i / kPerRow, i % kPerRow * Step);
    }
  }
}

}  // namespace tvm_cutlass
