// CUDA's errors as exceptions, and its handles as owners.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <memory>
#include <type_traits>

#include "errors.h"

namespace serving {

inline void check(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) {
    fail(TVM_CUTLASS_OUT_OF_MEMORY, "The GPU is out of memory. Free some, or compile the model ",
         "with smaller upper bounds for its dimensions.");
  } else if (status != cudaSuccess) {
    fail(TVM_CUTLASS_FAILED, "CUDA failed: ", cudaGetErrorString(status),
         ". Run `tvm-cutlass doctor` to check the driver and the GPU.");
  }
}

// The buffers, graphs, streams and events that this library holds. Unlike the GPU's free memory,
// this shows a leak whatever other processes do.
inline std::atomic<int64_t> live_handles;
inline int64_t count_handles() { return live_handles; }

template <typename Handle, cudaError_t (*destroy)(Handle)>
struct Destroyer {
  void operator()(Handle handle) const { destroy(handle), --live_handles; }
};

template <typename Handle, cudaError_t (*destroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Handle, destroy>>;

using DeviceMemory = Owned<void*, cudaFree>;
using MappedMemory = Owned<void*, cudaFreeHost>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

template <typename Owner>
Owner own(typename Owner::pointer handle) {
  live_handles += handle != nullptr;
  return Owner(handle);
}

// Calls a CUDA function whose first parameter receives a new handle.
template <typename Owner, typename... Parameters, typename... Arguments>
Owner create(cudaError_t (*function)(typename Owner::pointer*, Parameters...),
             Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  check(function(&handle, arguments...));
  return own<Owner>(handle);
}

// Memory of the host that kernels can read and write.
inline MappedMemory allocate_mapped(size_t bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped));
  return own<MappedMemory>(data);
}

inline DeviceMemory allocate(size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes ? bytes : 1));
  return own<DeviceMemory>(data);
}

}  // namespace serving
