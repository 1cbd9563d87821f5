// Stands in for the CUDA runtime under real kernels' host code. It runs nothing, notes each
// launch, and refuses what `mock_refusal` names.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <string>

enum Refusal { kNothing, kTensorMap, kClusterQuery, kClusterLaunch, kPtx };

static std::map<void const*, std::string>& kernel_names() {
  static std::map<void const*, std::string> names;
  return names;
}
static std::string launched;

extern "C" {
int mock_refusal;

char const* mock_take_launches() {
  static std::string taken;
  taken = std::move(launched), launched.clear();
  return taken.c_str();
}

static CUresult encode() {
  return mock_refusal == kTensorMap ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
cudaError_t cudaGetDriverEntryPointByVersion(char const*, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return *function = reinterpret_cast<void*>(encode), cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveClusters(int* count, void const*, cudaLaunchConfig_t const*) {
  return *count = mock_refusal == kClusterQuery ? 0 : 66, cudaSuccess;
}
cudaError_t cudaLaunchKernelExC(cudaLaunchConfig_t const* config, void const* kernel, void**) {
  if (mock_refusal == kPtx) return cudaErrorUnsupportedPtxVersion;
  if (mock_refusal == kClusterLaunch && config->attrs[0].id == cudaLaunchAttributeClusterDimension)
    return cudaErrorInvalidClusterSize;
  return launched += kernel_names()[kernel] + "\n", cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, void const*, int,
                                                                   size_t, unsigned) {
  return *count = 1, cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 132, cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return *version = 12040, cudaSuccess; }
cudaError_t cudaFuncSetAttribute(void const*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
char const* cudaGetErrorString(cudaError_t) { return "mock"; }

void __cudaRegisterFunction(void**, void const* kernel, char*, char const* name) {
  kernel_names()[kernel] = name;
}
void** __cudaRegisterFatBinary() { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}
}
