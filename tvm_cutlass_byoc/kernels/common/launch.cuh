// Programmatic dependent launch: a kernel's prologue overlaps the end of the previous kernel.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <type_traits>

#include "kernels/common/call.h"

#define TVM_CUTLASS_TRY(expression)                                           \
  do {                                                                        \
    if (cudaError_t error = (expression); error != cudaSuccess) return error; \
  } while (false)

namespace tvm_cutlass {

constexpr bool kHasDependentLaunch = TVM_CUTLASS_SM >= 90;
constexpr int kMaxGridZ = 65535;

template <class T, class U>
__host__ __device__ constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

// Lets the next kernel start on its weights. Attention and norms do so at once, so that the GEMM
// after them overlaps the GEMM before them.
__device__ inline void launch_dependents() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Before this returns, a thread may read early operands only, and may write no global memory.
__device__ inline void wait_for_previous_grid() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void grid_dependency_wait() { wait_for_previous_grid(), launch_dependents(); }

// Every kernel is a struct with Params, Shared, kThreads, kBlocksPerSm and a `run`.
template <class Body>
__global__ void __launch_bounds__(Body::kThreads, Body::kBlocksPerSm)
    kernel(__grid_constant__ typename Body::Params const params) {
  // Swizzled tiles repeat every 1024 bytes.
  extern __shared__ __align__(1024) uint8_t memory[];
  Body::run(params, *reinterpret_cast<typename Body::Shared*>(memory));
}

template <class Body, class = void>
constexpr bool kPrefersL1 = false;
template <class Body>
constexpr bool kPrefersL1<Body, std::enable_if_t<Body::kPrefersL1>> = true;

template <class Body, int ClusterSize = 1>
class Launcher {
  static constexpr auto kFunction = kernel<Body>;
  static constexpr int kThreads = Body::kThreads;
  static constexpr int kSharedBytes = sizeof(typename Body::Shared);
  static_assert(TVM_CUTLASS_SM == 90 || kSharedBytes <= 99 * 1024,
                "This build may run on an A10, L4 or RTX card, which gives a block 99 KiB.");

 public:
  // How many clusters the current device holds at once. The first call also sets the kernel up.
  static cudaError_t capacity(int& clusters) {
    static std::atomic<int> known[kMaxDevices];
    int device;
    TVM_CUTLASS_TRY(cudaGetDevice(&device));
    if (device >= kMaxDevices) return cudaErrorInvalidDevice;
    if ((clusters = known[device]) > 0) return cudaSuccess;

    TVM_CUTLASS_TRY(
        cudaFuncSetAttribute(kFunction, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    if constexpr (kHasDependentLaunch && !kPrefersL1<Body>) {
      // Two kernels share a multiprocessor only if they split its L1 cache in the same way.
      TVM_CUTLASS_TRY(cudaFuncSetAttribute(kFunction,
                                           cudaFuncAttributePreferredSharedMemoryCarveout,
                                           cudaSharedmemCarveoutMaxShared));
    }
    if constexpr (ClusterSize > 1) {
      cudaLaunchAttribute cluster = cluster_attribute();
      cudaLaunchConfig_t const config{ClusterSize, kThreads, kSharedBytes, nullptr, &cluster, 1};
      TVM_CUTLASS_TRY(or_declined(cudaOccupancyMaxActiveClusters(&clusters, kFunction, &config)));
      if (clusters == 0) return kDeclined;
    } else {
      int multiprocessors;
      TVM_CUTLASS_TRY(
          cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
      TVM_CUTLASS_TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&clusters, kFunction, kThreads,
                                                                    kSharedBytes));
      clusters *= multiprocessors;
    }
    known[device] = clusters;
    return clusters > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources;
  }

  static cudaError_t launch(dim3 grid, cudaStream_t stream, typename Body::Params const& params) {
    int clusters;
    TVM_CUTLASS_TRY(capacity(clusters));
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if constexpr (ClusterSize > 1) attributes[count++] = cluster_attribute();
    if constexpr (kHasDependentLaunch) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    cudaLaunchConfig_t const config{grid, kThreads, kSharedBytes, stream, attributes, count};
    return or_declined(cudaLaunchKernelEx(&config, kFunction, params));
  }

 private:
  static constexpr int kMaxDevices = 64;

  // A share of a card, as MPS or a green context gives, may have no room for a cluster.
  static cudaError_t or_declined(cudaError_t status) {
    bool const is_refusal = status == cudaErrorInvalidClusterSize ||
                            status == cudaErrorInvalidConfiguration ||
                            status == cudaErrorLaunchOutOfResources ||
                            status == cudaErrorInvalidValue || status == cudaErrorNotSupported;
    if (ClusterSize == 1 || !is_refusal) return status;
    cudaGetLastError();
    return kDeclined;
  }

  static cudaLaunchAttribute cluster_attribute() {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {ClusterSize, 1, 1};
    return attribute;
  }
};

}  // namespace tvm_cutlass
