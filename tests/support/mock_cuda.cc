// The session on a stand-in for CUDA that runs on the CPU.
//
// "GPU" memory is host memory, and work is done when it is queued. As in a real graph, a captured
// call does not run, and is replayed later on the addresses that it was given.
#include <cuda_runtime.h>

#include <cstring>
#include <map>
#include <utility>

static uint3 blockIdx, threadIdx;
#define TVM_CUTLASS_SM 80
static dim3 gridDim, blockDim;
static void __syncthreads() {}
static void __threadfence_system() {}
static unsigned atomicInc(unsigned* count, unsigned most) {
  return std::exchange(*count, *count < most ? *count + 1 : 0);
}
static uint4 __ldcs(const uint4* address) { return *address; }
#include "runtime/native/model.h"

namespace ffi = tvm::ffi;

struct CUgraphNode_st {
  dim3 grid, block;
  serving::Batch batch;
};
struct CUgraph_st {
  std::vector<std::shared_ptr<CUgraphNode_st>> copies;  // Of the inputs, and maybe of the outputs.
  std::vector<std::pair<ffi::Function, std::vector<ffi::Any>>> calls;
};
struct CUgraphExec_st : CUgraph_st {};

static CUgraph_st* capturing;
static std::map<void*, size_t> allocations;
static int64_t allocated_bytes, live_graphs, memory_limit = INT64_MAX;

extern "C" {
cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (allocated_bytes + int64_t(bytes) > memory_limit) return cudaErrorMemoryAllocation;
  *data = memset(aligned_alloc(256, bytes / 256 * 256 + 256), 0xFF, bytes);
  allocated_bytes += allocations[*data] = bytes;
  return cudaSuccess;
}
cudaError_t cudaFree(void* data) {
  allocated_bytes -= allocations.extract(data).mapped();
  return free(data), cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return *attributes = {cudaMemoryTypeUnregistered}, cudaSuccess;
}
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) { return cudaMalloc(data, bytes); }
cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  return memcpy(to, from, size), cudaSuccess;
}

static void run(const CUgraphNode_st& copy) {
  gridDim = copy.grid, blockDim = copy.block;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
      serving::copy_tensors(copy.batch);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void** arguments) {
  const CUgraphNode_st copy{config->gridDim, config->blockDim, *(serving::Batch*)arguments[0]};
  capturing ? capturing->copies.push_back(std::make_shared<CUgraphNode_st>(copy)) : run(copy);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return capturing = new CUgraph_st, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  return *graph = std::exchange(capturing, nullptr), cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* to, cudaGraph_t in, unsigned long long) {
  return ++live_graphs, *to = new CUgraphExec_st{*in}, cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData**, size_t*) {
  static cudaGraphNode_t last;
  return last = capturing->copies.back().get(), *nodes = &last, cudaSuccess;
}
cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* launch) {
  *node = {launch->gridDim, launch->blockDim, *(serving::Batch*)launch->kernelParams[0]};
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  run(*graph->copies[0]);
  for (auto& [function, arguments] : graph->calls) {
    std::vector<ffi::AnyView> views(arguments.begin(), arguments.end());
    ffi::Any result;
    function.CallPacked(views.data(), views.size(), &result);
  }
  if (graph->copies.size() > 1) run(*graph->copies[1]);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return --live_graphs, delete graph, cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamGetId(cudaStream_t, unsigned long long* id) { return *id = 0, cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t) { return "mock"; }
const char* cudaGetErrorString(cudaError_t) { return "mock"; }
}

// The VM's instrument: (function, name, before or after, result, arguments...).
static void record_call(ffi::PackedArgs call, ffi::Any* skip) {
  const auto name = call[1].cast<std::string>();
  const bool is_kernel = name.find("vm.builtin") != 0 && name.find("shape_func") != 0;
  if (!capturing || !is_kernel || !call[0].as<ffi::Function>()) return;
  *skip = 1;
  auto& arguments = capturing->calls.emplace_back(call[0].cast<ffi::Function>(), 0).second;
  for (int i = 4; i < call.size(); ++i) {
    arguments.push_back(call[i]);
    if (auto tensor = call[i].as<ffi::Tensor>()) {
      arguments.back() = serving::view_of(tensor->data_ptr(), tensor->shape(), tensor->dtype(),
                                          tensor->device(), nullptr);
    }
  }
}

static ffi::Tensor on_gpu(ffi::Tensor tensor) {
  DLManagedTensor* relabelled = tensor.ToDLPack();
  relabelled->dl_tensor.device.device_type = kDLCUDA;
  return ffi::Tensor::FromDLPack(relabelled);
}

// The CPU stands for every GPU.
static serving::Functions open_model(ffi::Module library, std::string manifest, int,
                                     ffi::Any weights, bool collects) {
  const DLDevice device{kDLCPU, 0};
  const ffi::Module machine = serving::start_machine(library, device);
  serving::function_of(machine, "set_instrument")(ffi::Function::FromPacked(record_call));
  return serving::open_model({manifest, "manifest.json"}, machine, device, weights, collects);
}

static ffi::Array<int64_t> usage() { return {allocated_bytes, live_graphs}; }
static void limit_memory(int64_t bytes) { memory_limit = bytes; }

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tvm_cutlass_open_model, open_model);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(tvm_cutlass_count_handles, serving::count_handles);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mock_on_gpu, on_gpu);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mock_usage, usage);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mock_limit_memory, limit_memory);
