// TMA, Hopper's copy engine: describing an operand to it, and moving boxes of that operand.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/common/launch.cuh"
#include "kernels/common/tree.cuh"

namespace tvm_cutlass {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// One elected thread calls this. Were each lane to set a barrier up, they would do so in turn, with
// a fence for each.
template <int Count>
__device__ void init_barriers(Barrier (&barriers)[Count], int arrivals) {
#pragma unroll
  for (Barrier& barrier : barriers) barrier.init(arrivals);
}

// The address of a place in shared memory, as another block of the cluster has it.
__device__ inline uint32_t in_block(void const* local, int rank) {
  return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
}

// Stores four words in another block, and counts their bytes on its barrier.
template <class Word>
__device__ void send_16_bytes(uint32_t to, Word const* words, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
      "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "r"(bit_cast<uint32_t>(words[0])), "r"(bit_cast<uint32_t>(words[1])),
      "r"(bit_cast<uint32_t>(words[2])), "r"(bit_cast<uint32_t>(words[3])), "r"(barrier)
      : "memory");
}

// The current stage of a pipeline, and the phase of its barriers.
template <int Stages>
struct PipelineState {
  int stage = 0, phase = 0;
  __device__ void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }
  __device__ void skip(int count) {
    phase ^= (stage + count) / Stages & 1;
    stage = (stage + count) % Stages;
  }
};

// Boxes that reach outside the operand read zeros there, and write nothing.
struct TensorMap {
  CUtensorMap map;
  // 0 for a batch axis that broadcasts, else 1.
  int outer_step, inner_step;

  // A box has `rows` runs of `run_bytes` along `axis`, swizzled over their whole length.
  cudaError_t describe(Operand const& operand, int element_bytes, int axis, int run_bytes, int rows,
                       bool rounds_to_tf32 = false) {
    if (!is_aligned(operand, axis, element_bytes, 16)) return kDeclined;
    int const order[4] = {axis, kRow + kColumn - axis, kInner, kOuter};
    cuuint64_t sizes[4], strides[4];
    for (int i = 0; i < 4; ++i) {
      int64_t const size = operand.size[order[i]], stride = operand.stride[order[i]];
      sizes[i] = stride == 0 ? 1 : size;
      strides[i] = sizes[i] == 1 ? 16 : stride * element_bytes;
    }
    inner_step = sizes[2] > 1;
    outer_step = sizes[3] > 1;
    cuuint32_t const box[4] = {cuuint32_t(run_bytes / element_bytes), cuuint32_t(rows), 1, 1};
    cuuint32_t const steps[4] = {1, 1, 1, 1};
    auto const swizzle = run_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : run_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                         : run_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
    static auto const encode = find<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
    if (!encode) return kDeclined;
    CUresult const result =
        encode(&map, type_of(element_bytes, rounds_to_tf32), 4, operand.data, sizes, strides + 1,
               box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS ? cudaSuccess : kDeclined;
  }

  // For a dense image with its channels last. A box has `channels` of `pixels` positions of a
  // window, whose corner goes by `steps` from `lower` to `upper` past the image's last pixel.
  cudaError_t describe_im2col(Operand const& image, int element_bytes, int channels, int pixels,
                              int const* lower, int const* upper, cuuint32_t const* steps) {
    if (!is_aligned(image, kColumn, element_bytes, 16)) return kDeclined;
    cuuint64_t sizes[4], strides[4];
    for (int i = 0; i < 4; ++i) {
      if (image.size[3 - i] <= 0) return kDeclined;
      sizes[i] = image.size[3 - i];
      strides[i] = image.stride[3 - i] ? image.stride[3 - i] * element_bytes : 16;
    }
    static auto const encode = find<PFN_cuTensorMapEncodeIm2col_v12000>("cuTensorMapEncodeIm2col");
    if (!encode) return kDeclined;
    CUresult const result =
        encode(&map, type_of(element_bytes, element_bytes == sizeof(float)), 4, image.data, sizes,
               strides + 1, lower, upper, channels, pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS ? cudaSuccess : kDeclined;
  }

  __device__ void prefetch_description() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
  }

  // `at.column` counts along the contiguous axis. The box lands in every block of `blocks`, a mask
  // of ranks in the cluster, or in this block alone.
  __device__ void load(void* to, Barrier& barrier, Position at, uint16_t blocks = 0) const {
    constexpr uint64_t kEvictNormal = 0x1000000000000000;
    auto* word = reinterpret_cast<uint64_t*>(&barrier);
    int const inner = at.inner * inner_step, outer = at.outer * outer_step;
    if (blocks) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, word, blocks, kEvictNormal, to, at.column,
                                             at.row, inner, outer);
    } else {
      cute::SM90_TMA_LOAD_4D::copy(&map, word, kEvictNormal, to, at.column, at.row, inner, outer);
    }
  }

  // The caller commits it to a group.
  __device__ void store(void const* from, Position at) const {
    cute::SM90_TMA_STORE_4D::copy(&map, from, at.column, at.row, at.inner, at.outer);
  }

 private:
  static CUtensorMapDataType type_of(int element_bytes, bool rounds_to_tf32) {
    return rounds_to_tf32       ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
           : element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
           : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
           : element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }

  // Through the runtime, so that the library links without the driver.
  template <class Function>
  static Function find(char const* name) {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
    return reinterpret_cast<Function>(function);
  }
};

}  // namespace tvm_cutlass
