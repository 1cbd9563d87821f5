// The GPU side of the profiler. Its arguments are numbers and bytes, so it works over TVM's RPC
// too.
#include <dlfcn.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <chrono>
#include <vector>

#include "kernels/common/call.h"
#include "kernels/common/numeric.cuh"
#include "profiler/native/ending.h"

namespace tvm_cutlass {
namespace {

using tvm::ffi::Bytes;
using tvm::ffi::String;

constexpr auto kPatience = std::chrono::seconds(20);
constexpr int kBlocks = 1024, kThreads = 256;

// One launch. Its operands follow it.
struct Step {
  Kernel* kernel;
  int64_t runtime_setting;
  double scalar;
  void* workspace;
  int64_t workspace_bytes;
  int64_t operands;
};

std::vector<void*> buffers;
std::vector<cudaGraphExec_t> graphs;

void check(cudaError_t status) {
  if (status != cudaSuccess) TVM_FFI_THROW(RuntimeError) << cudaGetErrorString(status);
}

cudaStream_t stream() {
  static cudaStream_t made = nullptr;
  if (!made) check(cudaStreamCreate(&made));
  return made;
}

// Only the end of the process stops a kernel that hangs.
void finish() {
  auto const deadline = std::chrono::steady_clock::now() + kPatience;
  cudaError_t status;
  while ((status = cudaStreamQuery(stream())) == cudaErrorNotReady)
    if (std::chrono::steady_clock::now() > deadline) end_process();
  check(status);
}

template <class Visit>
void with_type(String const& dtype, Visit visit) {
  if (dtype == "float64") return visit(double{});
  if (dtype == "float32") return visit(float{});
  if (dtype == "float16") return visit(half_t{});
  if (dtype == "bfloat16") return visit(bfloat16_t{});
  if (dtype == "float8_e4m3fn") return visit(float_e4m3_t{});
  if (dtype == "float8_e5m2") return visit(float_e5m2_t{});
  if (dtype == "int64") return visit(int64_t{});
  if (dtype == "int32") return visit(int32_t{});
  if (dtype == "bool") return visit(bool{});
  visit(int8_t{});
}

template <class T>
__global__ void randomize(T* data, int64_t count, float spread, bool rounds) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    uint64_t bits = reinterpret_cast<uint64_t>(data + i);
    for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
    float const value = (float(bits >> 40) / (1 << 23) - 1) * spread;
    data[i] = convert<T>(rounds ? rintf(value) : value);
  }
}

__device__ unsigned long long mismatch_count;

// How far apart the neighbours of a value are, where the type has 8 bits.
template <class T>
__device__ float byte_step(float value) {
  if (std::is_same_v<T, float_e4m3_t>) return fabsf(value) / 8;
  if (std::is_same_v<T, float_e5m2_t>) return fabsf(value) / 4;
  return std::is_same_v<T, int8_t>;
}

template <class T>
__global__ void compare(T const* found, T const* expected, int64_t count) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    float const a = convert<float>(found[i]), b = convert<float>(expected[i]);
    // The sums are exact, so only the epilogue's last rounding, or its quick math, may differ.
    float const slack = (sizeof(T) < 4 ? 0.01f : 1e-4f) * (1 + fabsf(b)) + byte_step<T>(b);
    bool const agree = a == b || fabsf(a - b) <= slack || (a != a && b != b);
    if (!agree) atomicAdd(&mismatch_count, 1);
  }
}

cudaError_t enqueue(Bytes const& steps) {
  for (char const* at = steps.data(); at < steps.data() + steps.size();) {
    Step step;
    memcpy(&step, at, sizeof step);
    std::vector<Operand> operands(step.operands);
    memcpy(operands.data(), at += sizeof step, operands.size() * sizeof(Operand));
    at += operands.size() * sizeof(Operand);
    Call const call{operands.data(), step.scalar,          step.runtime_setting,
                    step.workspace,  step.workspace_bytes, nullptr,
                    stream()};
    if (cudaError_t status = step.kernel(call); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

// Such as "90 NVIDIA H200".
String gpu() {
  cudaDeviceProp device;
  check(cudaGetDeviceProperties(&device, 0));
  return std::to_string(device.major * 10 + device.minor) + " " + device.name;
}

int64_t find(String path, String name) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* function = library ? dlsym(library, name.c_str()) : nullptr;
  if (!function) TVM_FFI_THROW(RuntimeError) << dlerror();
  return reinterpret_cast<int64_t>(function);
}

int64_t allocate(int64_t bytes) {
  check(cudaMalloc(&buffers.emplace_back(), std::max<int64_t>(bytes, 1)));
  return reinterpret_cast<int64_t>(buffers.back());
}

void release() {
  for (void* buffer : std::exchange(buffers, {})) check(cudaFree(buffer));
  for (cudaGraphExec_t graph : std::exchange(graphs, {})) check(cudaGraphExecDestroy(graph));
}

void fill(int64_t address, int64_t count, String dtype, double spread, bool rounds) {
  with_type(dtype, [&](auto element) {
    auto* data = reinterpret_cast<decltype(element)*>(address);
    randomize<<<kBlocks, kThreads, 0, stream()>>>(data, count, spread, rounds);
  });
}

void copy_in(int64_t address, Bytes values) {
  check(cudaMemcpyAsync(reinterpret_cast<void*>(address), values.data(), values.size(),
                        cudaMemcpyHostToDevice, stream()));
  finish();
}

int64_t mismatches(int64_t found, int64_t expected, int64_t count, String dtype) {
  unsigned long long wrong = 0;
  finish();
  check(cudaMemcpyToSymbol(mismatch_count, &wrong, sizeof wrong));
  with_type(dtype, [&](auto element) {
    using Pointer = decltype(element) const*;
    compare<<<kBlocks, kThreads, 0, stream()>>>(Pointer(found), Pointer(expected), count);
  });
  finish();
  check(cudaMemcpyFromSymbol(&wrong, mismatch_count, sizeof wrong));
  return wrong;
}

void run(Bytes steps) {
  check(enqueue(steps));
  finish();
}

int64_t record(Bytes steps) {
  cudaGraph_t graph;
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed));
  cudaError_t const status = enqueue(steps);
  check(cudaStreamEndCapture(stream(), &graph));
  check(status);
  check(cudaGraphInstantiate(&graphs.emplace_back(), graph));
  check(cudaGraphDestroy(graph));
  return graphs.size() - 1;
}

// The seconds that one replay takes, after one that is not counted.
double replay(int64_t graph, int64_t repeats) {
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  for (int i = 0; i <= repeats; ++i) {
    check(cudaGraphLaunch(graphs.at(graph), stream()));
    if (i == 0 || i == repeats) check(cudaEventRecord(events[i > 0], stream()));
  }
  finish();
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  return milliseconds * 1e-3 / repeats;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gpu, gpu);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(find, find);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate, allocate);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(release, release);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fill, fill);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(copy_in, copy_in);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mismatches, mismatches);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(record, record);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(replay, replay);

}  // namespace tvm_cutlass
