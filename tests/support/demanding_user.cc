// Uses the C API as a server would, on support/serving.py's encoder. It ends in the way that its
// second argument names, and must do so with status 0.
#include <cuda_runtime.h>
#include <tvm_cutlass.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#define REQUIRE(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, tvm_cutlass_last_error()), exit(1)

// Its destructor runs after CUDA has shut down.
std::unique_ptr<tvm_cutlass_model, void (*)(tvm_cutlass_model*)> model(nullptr, tvm_cutlass_close);

constexpr int kTokens = 6 * 48, kOutputBytes = (kTokens + 6) * 128 * 2;

struct Buffers {
  int32_t ids[kTokens], mask[kTokens];
  char outputs[kOutputBytes];
};

tvm_cutlass_status run(Buffers* at, DLDeviceType kind, int64_t batch, int64_t seq,
                       cudaStream_t stream) {
  int64_t shape[] = {batch, seq, 128}, first[] = {batch, 1, 128};
  const DLDataType int32{kDLInt, 32, 1}, half{kDLFloat, 16, 1};
  const DLTensor inputs[] = {{at->ids, {kind, 0}, 2, int32, shape},
                             {at->mask, {kind, 0}, 2, int32, shape}};
  const DLTensor outputs[] = {{at->outputs, {kind, 0}, 3, half, shape},
                              {at->outputs, {kind, 0}, 3, half, first, nullptr, kTokens * 256}};
  return tvm_cutlass_run(model.get(), inputs, 2, outputs, 2, stream);
}

// Each call on the GPU, in its own memory or in pinned memory, must equal one on the host.
void serve(int client) {
  Buffers* placed;
  const DLDeviceType kind = client % 2 ? kDLCUDA : kDLCUDAHost;
  REQUIRE(!(client % 2 ? cudaMalloc(&placed, sizeof(Buffers))
                       : cudaMallocHost(&placed, sizeof(Buffers))));
  for (int step = 0; step < 60; ++step) {
    const int batch = 1 + (client + step) % 6, seq = 1 + (client * 11 + step * 7) % 48;
    auto expected = std::make_unique<Buffers>(), found = std::make_unique<Buffers>();
    for (int i = 0; i < kTokens; ++i) expected->ids[i] = (i + step) % 100, expected->mask[i] = 1;
    const bool is_bad = step % 7 == 3;
    if (is_bad) expected->ids[0] = 100;
    cudaStream_t stream = step % 3 ? nullptr : cudaStreamPerThread;
    if (step % 3 == 1) REQUIRE(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    REQUIRE(!cudaMemcpyAsync(placed, expected.get(), sizeof(Buffers), cudaMemcpyDefault, stream));
    const tvm_cutlass_status status = is_bad ? TVM_CUTLASS_BAD_VALUE : TVM_CUTLASS_OK;
    REQUIRE(run(placed, kind, batch, seq, stream) == status);
    REQUIRE(run(expected.get(), kDLCPU, batch, seq, nullptr) == status);
    REQUIRE(!cudaMemcpyAsync(found.get(), placed, sizeof(Buffers), cudaMemcpyDefault, stream));
    REQUIRE(!cudaStreamSynchronize(stream));
    REQUIRE(is_bad || !memcmp(found.get(), expected.get(), sizeof(Buffers)));
    if (step % 3 == 1) REQUIRE(!cudaStreamDestroy(stream));
  }
  REQUIRE(!(client % 2 ? cudaFree(placed) : cudaFreeHost(placed)));
}

int main(int, char** argv) {
  const std::string ending = argv[2];
  tvm_cutlass_model* opened;
  for (int device : {-1, 99}) {
    REQUIRE(tvm_cutlass_open(argv[1], device, &opened) == TVM_CUTLASS_NO_GPU);
  }
  for (int time = 0; time < 3; ++time) {
    REQUIRE(!tvm_cutlass_open(argv[1], 0, &opened));
    model.reset(opened);
  }
  std::vector<std::thread> clients;
  for (int client = 0; client < 6; ++client) clients.emplace_back(serve, client);
  for (std::thread& client : clients) client.join();
  REQUIRE(!tvm_cutlass_synchronize(model.get()));

  if (ending == "after a fault") {
    Buffers* placed;
    REQUIRE(!cudaMalloc(&placed, sizeof(Buffers)));
    int64_t shape[] = {2, 2, 128}, first[] = {2, 1, 128}, wild[] = {int64_t(1) << 40, 1};
    const DLTensor input{placed, {kDLCUDA, 0}, 2, {kDLInt, 32, 1}, shape, wild};
    const DLTensor inputs[] = {input, input};
    const DLTensor outputs[] = {{placed, {kDLCUDA, 0}, 3, {kDLFloat, 16, 1}, shape},
                                {placed, {kDLCUDA, 0}, 3, {kDLFloat, 16, 1}, first}};
    REQUIRE(tvm_cutlass_run(model.get(), inputs, 2, outputs, 2, nullptr) == TVM_CUTLASS_FAILED);
  }
  if (ending == "never") model.release();
  if (ending != "at exit") model.reset();
}
