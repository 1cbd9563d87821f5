// Checks the tensors that a C program describes by hand. A wrong one would fault on the GPU, which
// CUDA does not recover from.
#pragma once

#include "input.h"

namespace serving {

inline void check_memory(const DLTensor& tensor, const char* kind, const TensorSpec& spec,
                         DLDevice device) {
  auto refuse = [&](const auto&... fault) {
    fail(TVM_CUTLASS_BAD_ARGUMENT, kind, " ", spec.name, fault...);
  };
  if (shape_of(tensor).Product() == 0) return;
  if (!tensor.data) refuse(" has a null pointer as its data.");
  cudaPointerAttributes memory{};
  check(cudaPointerGetAttributes(&memory, address_of(tensor)));
  if (is_on_host(tensor)) {
    if (memory.type == cudaMemoryTypeDevice) refuse(" is a GPU's memory. Label it kDLCUDA.");
    if (!ffi::IsContiguous(tensor)) refuse(" is on the host, so it must be dense.");
    return;
  }
  if (memory.type == cudaMemoryTypeUnregistered) refuse(" is the host's memory. Label it kDLCPU.");
  if (memory.type == cudaMemoryTypeDevice && memory.device != device.device_id) {
    refuse(" is on GPU ", memory.device, ", and the model is on GPU ", device.device_id, ".");
  }
  if (uintptr_t(address_of(tensor)) % std::max(tensor.dtype.bits / 8, 1)) {
    refuse(" is not aligned to the size of its elements.");
  }
}

inline void check_output(const DLTensor& tensor, const TensorSpec& spec, const ffi::Shape& shape,
                         const DLTensor& first_output) {
  if (!has_shape(tensor, shape)) {
    fail(TVM_CUTLASS_BAD_SHAPE, "Output ", spec.name, " has shape ", spelt(shape_of(tensor)),
         ", but these inputs give ", spelt(shape), ". tvm_cutlass_output_shape gives that shape.");
  }
  if (tensor.dtype != spec.dtype || !ffi::IsContiguous(tensor)) {
    fail(TVM_CUTLASS_BAD_ARGUMENT, "Output ", spec.name, " must be dense, and ", spec.dtype, ".");
  }
  if (is_on_host(tensor) != is_on_host(first_output)) {
    fail(TVM_CUTLASS_BAD_ARGUMENT, "The outputs must be all on the host, or all on the GPU.");
  }
}

}  // namespace serving
