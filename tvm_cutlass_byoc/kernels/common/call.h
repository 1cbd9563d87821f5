// What the host code of a partition hands to a kernel. No size is compiled into a kernel, so one
// object file serves every shape, the profiler and the deployed module.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

namespace tvm_cutlass {

// Every operand is a strided view with these four axes. A stride of zero broadcasts.
enum Axis { kOuter, kInner, kRow, kColumn };

struct Operand {
  void* data;
  int64_t size[4];
  int64_t stride[4];
  bool is_early;  // No kernel in flight writes it, so it may be read before the previous one ends.
};

struct Call {
  Operand const* operands;
  double scalar;            // Attention's scale, or the epsilon of a norm or of moments.
  int64_t runtime_setting;  // The part of a config that needs no recompiling.
  void* workspace;
  int64_t workspace_bytes;
  // Null, or the rows hold only the tokens that a mask keeps: their count, then where each sequence
  // starts, then where the last ends, then the sequences from the longest to the shortest. Its
  // writer ends before the next kernel starts, so it may be read before a wait.
  int const* packing;
  cudaStream_t stream;
};

// A call's operands by value, as a kernel's parameter.
template <int Count>
struct Operands {
  Operand all[Count];
  explicit Operands(Call const& call) { std::copy_n(call.operands, Count, all); }
};

using Kernel = cudaError_t(Call const&);

// A kernel returns this for sizes or an alignment that it cannot take, and for a TMA map or a
// cluster that the card refuses. It has then written no output, so another kernel may run.
constexpr cudaError_t kDeclined = cudaErrorNotSupported;

// Whether every run of elements along `axis` is contiguous and starts on a multiple of `bytes`.
inline bool is_aligned(Operand const& operand, int axis, int element_bytes, int bytes) {
  bool aligned = reinterpret_cast<uintptr_t>(operand.data) % bytes == 0;
  for (int other = 0; other < 4; ++other) {
    if (operand.size[other] == 1) continue;
    int64_t const stride = operand.stride[other];
    aligned &= other == axis ? stride == 1 : stride * element_bytes % bytes == 0;
  }
  return aligned;
}

}  // namespace tvm_cutlass
