// What every model.so exports of the runtime.
#include "model.h"

namespace serving {

void require_gpu(int index, int sm) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count);
      status || index < 0 || index >= count) {
    fail(TVM_CUTLASS_NO_GPU, "This needs an NVIDIA GPU (cuda:", index, "), but ",
         status ? cudaGetErrorString(status) : "there is no such one",
         ". Check nvidia-smi and CUDA_VISIBLE_DEVICES. The driver must be 580 or newer.");
  }
  ffi::CUDADeviceGuard guard(index);
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, copy_tensors);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    fail(TVM_CUTLASS_NO_GPU, "This model was built for sm_", sm, ", which cuda:", index,
         " cannot run. Compile it again for that GPU.");
  }
  check(status);
}

Functions open_on_gpu(ffi::Module library, std::string manifest_text, int index, ffi::Any weights,
                      bool collects) {
  const Manifest manifest(manifest_text, "manifest.json");
  require_gpu(index, manifest.sm);
  ffi::CUDADeviceGuard guard(index);
  const DLDevice device{kDLCUDA, index};
  return open_model(manifest, start_machine(library, device), device, weights, collects);
}

}  // namespace serving

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tvm_cutlass_open_model, serving::open_on_gpu);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(tvm_cutlass_count_handles, serving::count_handles);
