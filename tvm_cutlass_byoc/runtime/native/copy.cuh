// The one kernel round a graph. It gathers, converts and checks the inputs, and copies the outputs,
// looking for overflow in both.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <dlpack/dlpack.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <vector>

#include "overflow.cuh"
#include "resources.h"

namespace serving {

constexpr int kMaxRank = 8;

// From a strided tensor of any type to a dense one.
struct Copy {
  const char* source;
  char* target;  // Null for an output that is only looked at.
  int64_t count;
  DLDataType from, to;
  bool verbatim;  // Both are dense and aligned, and there is nothing to convert or check.
  bool checked;   // Each value must be a whole number in [low, high].
  int rank;
  int64_t low, high;
  int64_t shape[kMaxRank], strides[kMaxRank];
  Watch watch;
  // Unless this is 0, the source is a block of int32: the padding, the bounds of the rows within
  // the block, and their values. The target's rows are this long.
  int64_t padded_width;
  const char* host_block;

  void pad_to(ffi::ShapeView padded, const char* block) {
    count = padded.Product(), padded_width = padded[1], host_block = block, verbatim = false;
  }

  bool operator==(const Copy& other) const {
    auto scalars = [](const Copy& c) {
      return std::tie(c.source, c.target, c.count, c.from.code, c.from.bits, c.to.code, c.to.bits,
                      c.verbatim, c.checked, c.rank, c.low, c.high, c.watch.limit, c.watch.tensor,
                      c.padded_width);
    };
    return scalars(*this) == scalars(other) && std::equal(shape, shape + rank, other.shape) &&
           std::equal(strides, strides + rank, other.strides);
  }
};

// A value that failed its check. It is one word, so that racing threads leave one of theirs whole.
struct alignas(8) Fault {
  uint64_t raised : 1, copy : 15, position : 48;
};

// Calls `visit` with a value of the C++ type that `dtype` names, if there is one.
#pragma nv_exec_check_disable
template <typename Visit>
__host__ __device__ bool with_type(DLDataType dtype, Visit visit) {
  auto as = [&](int code, auto value) {
    bool matches = dtype.code == code && dtype.bits == 8 * sizeof(value);
    if (matches) visit(value);
    return matches;
  };
  return as(kDLInt, int64_t{}) || as(kDLInt, int32_t{}) || as(kDLInt, int16_t{}) ||
         as(kDLInt, int8_t{}) || as(kDLUInt, uint64_t{}) || as(kDLUInt, uint32_t{}) ||
         as(kDLUInt, uint16_t{}) || as(kDLUInt, uint8_t{}) || as(kDLBool, bool{}) ||
         as(kDLFloat, double{}) || as(kDLFloat, float{}) || as(kDLFloat, __half{}) ||
         as(kDLBfloat, __nv_bfloat16{});
}

// A value of any type. A double alone would round 64-bit integers.
struct Number {
  double real;
  int64_t whole;
  bool is_whole;
};

__host__ __device__ inline Number read(const char* address, DLDataType dtype) {
  Number number{};
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    T value = *reinterpret_cast<const T*>(address);
    if constexpr (std::is_integral_v<T>) {
      bool wraps = std::is_same_v<T, uint64_t> && int64_t(value) < 0;
      number = {double(value), int64_t(value), !wraps};
    } else {
      double real = sizeof(T) == 2 ? double(float(value)) : double(value);
      int64_t whole = real > -0x1p63 && real < 0x1p63 ? int64_t(real) : 0;
      number = {real, whole, double(whole) == real};
    }
  });
  return number;
}

__host__ __device__ inline void write(char* address, DLDataType dtype, Number number) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    bool is_integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;
    *reinterpret_cast<T*>(address) = is_integer ? T((long long)number.whole) : T(number.real);
  });
}

__host__ __device__ inline const char* source_of(const Copy& copy, int64_t position) {
  if (copy.padded_width) {
    const int* bounds =
        reinterpret_cast<const int*>(copy.source) + 1 + position / copy.padded_width;
    const int64_t place = bounds[0] + position % copy.padded_width;
    return copy.source + (place < bounds[1] ? place : 0) * sizeof(int);
  }
  int64_t offset = 0;
  for (int axis = copy.rank - 1; axis > 0; --axis) {
    offset += position % copy.shape[axis] * copy.strides[axis];
    position /= copy.shape[axis];
  }
  return copy.source + (offset + position * copy.strides[0]) * (copy.from.bits / 8);
}

// A thread has this many loads in flight, which a large copy needs to keep the memory busy.
constexpr int kVectorsAThread = 4;
using Vectors = uint4[kVectorsAThread];

__device__ inline bool are_within_limit(const Copy& copy, const Vectors& vectors) {
  bool is_within = true;
  with_type(copy.from, [&](auto type) {
    using T = decltype(type);
    using Real = std::conditional_t<sizeof(T) == 8, double, float>;
    if constexpr (!std::is_integral_v<T>) {
      T values[sizeof(vectors) / sizeof(T)];
      memcpy(static_cast<void*>(values), vectors, sizeof(vectors));
      const Real limit = copy.watch.limit;
#pragma unroll
      for (T value : values) is_within &= std::abs(Real(value)) <= limit;
    }
  });
  return is_within;
}

// Returns whether the value passed. One that fails is replaced, so that no kernel indexes with it.
__device__ inline bool copy_element(const Copy& copy, int64_t position,
                                    const Overflows& overflows) {
  const int width = copy.to.bits / 8;
  const char* source = source_of(copy, position);
  if (copy.watch) overflows.inspect(copy.watch, read(source, copy.from).real);
  if (!copy.target) return true;
  char* target = copy.target + position * width;
  if (!copy.checked && copy.from.code == copy.to.code && copy.from.bits == copy.to.bits) {
    for (int byte = 0; byte < width; ++byte) target[byte] = source[byte];
    return true;
  }
  Number number = read(source, copy.from);
  bool in_range = number.is_whole && number.whole >= copy.low && number.whole <= copy.high;
  bool passed = !copy.checked || in_range;
  write(target, copy.to, passed ? number : Number{double(copy.low), copy.low, true});
  return passed;
}

constexpr int kVectorBits = 8 * sizeof(uint4);

__host__ __device__ inline int64_t vectors_of(const Copy& copy) {
  return copy.verbatim ? copy.count * copy.to.bits / kVectorBits : 0;
}

__device__ inline void copy_vectors(const Copy& copy, int64_t first, int64_t step,
                                    const Overflows& overflows) {
  const int64_t end = vectors_of(copy);
  Vectors vectors{};
#pragma unroll
  for (int n = 0; n < kVectorsAThread; ++n) {
    // The source is read once, so it yields its place in L2 to the target.
    if (first + n * step < end)
      vectors[n] = __ldcs(reinterpret_cast<const uint4*>(copy.source) + first + n * step);
  }
#pragma unroll
  for (int n = 0; copy.target && n < kVectorsAThread; ++n) {
    if (first + n * step < end)
      reinterpret_cast<uint4*>(copy.target)[first + n * step] = vectors[n];
  }
  if (!copy.watch || are_within_limit(copy, vectors)) return;
  for (int64_t n = 0, i = first; n < kVectorsAThread && i < end; ++n, i += step) {
    for (int bit = 0; bit < kVectorBits; bit += copy.from.bits) {
      overflows.inspect(copy.watch,
                        read(copy.source + (i * kVectorBits + bit) / 8, copy.from).real);
    }
  }
}

// Where the copies of one launch say what they found.
struct Reports {
  Fault* fault;
  Overflows overflows;
  // With these, the last block to end raises a flag of the host. An event would hold the graph up.
  unsigned* ended_blocks;
  volatile int* has_ended;

  bool operator==(const Reports& other) const {
    return fault == other.fault && overflows.flags == other.overflows.flags &&
           has_ended == other.has_ended;
  }
};

struct Batch {
  static constexpr int kSize = 4, kThreads = 256;
  Copy copies[kSize];
  unsigned starts[kSize + 1];  // Each copy's first block, and the end of the last one's.
  int first;
  Reports reports;

  bool operator==(const Batch& other) const {
    return reports == other.reports && first == other.first &&
           std::equal(copies, copies + kSize, other.copies);
  }
};

// A block's share of one copy.
__device__ inline void copy_share(const Batch& batch) {
  int number = 0;
  while (blockIdx.x >= batch.starts[number + 1]) ++number;
  const Copy& copy = batch.copies[number];
  const int64_t start = int64_t(blockIdx.x - batch.starts[number]) * blockDim.x + threadIdx.x;
  const int64_t step = int64_t(batch.starts[number + 1] - batch.starts[number]) * blockDim.x;
  const Overflows& overflows = batch.reports.overflows;
  const int64_t vectors = vectors_of(copy);
  const int64_t rest = vectors ? vectors * (kVectorBits / copy.to.bits) : 0;
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  if (batch.first == 0 && number == 0 && start == 0) overflows.advance();
  for (int64_t i = start; i < vectors; i += step * kVectorsAThread) {
    copy_vectors(copy, i, step, overflows);
  }
  for (int64_t i = rest + start; i < copy.count; i += step) {
    if (copy_element(copy, i, overflows)) continue;
    overflows.excuse_call();
    Fault found{1, uint64_t(batch.first + number), uint64_t(i)};
    uint64_t word;
    memcpy(&word, &found, sizeof(word));
    *reinterpret_cast<volatile uint64_t*>(batch.reports.fault) = word;
    __threadfence_system();  // The host must see the fault no later than `has_ended`.
  }
}

__global__ void copy_tensors(const __grid_constant__ Batch batch) {
  copy_share(batch);
  if (!batch.reports.has_ended) return;
  __syncthreads();
  const unsigned last = gridDim.x - 1;
  if (threadIdx.x == blockDim.x - 1 && atomicInc(batch.reports.ended_blocks, last) == last) {
    *batch.reports.has_ended = 1;
  }
}

// The copies from `first` on, as many as one launch takes.
inline Batch batch_from(const std::vector<Copy>& copies, size_t first, Reports reports) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  Batch batch{{}, {}, int(first), reports};
  for (size_t i = 0; i < Batch::kSize; ++i) {
    const Copy& copy = batch.copies[i] = first + i < copies.size() ? copies[first + i] : Copy{};
    const int64_t work = copy.verbatim ? vectors_of(copy) / kVectorsAThread : copy.count;
    batch.starts[i + 1] = batch.starts[i] + std::min(work / Batch::kThreads + 1, kMaxBlocks);
  }
  return batch;
}

// With `overlaps`, this is a dependent launch on the cards that have those.
inline void launch_batch(Batch batch, cudaStream_t stream, bool overlaps = false) {
  void* argument = &batch;
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      batch.starts[Batch::kSize],      Batch::kThreads, 0, stream, &dependent,
      overlaps && TVM_CUTLASS_SM >= 90};
  check(cudaLaunchKernelExC(&config, (const void*)copy_tensors, &argument));
}

inline void launch_copies(const std::vector<Copy>& copies, size_t first, Reports reports,
                          cudaStream_t stream) {
  for (; first < copies.size(); first += Batch::kSize) {
    launch_batch(batch_from(copies, first, reports), stream);
  }
}

// A launch in a graph, whose work each call may change.
class CopyNode {
 public:
  CopyNode() = default;

  // `stream` is being captured.
  CopyNode(cudaStream_t stream, bool overlaps) {
    launch_batch(batch_from({}, 0, {}), stream, overlaps);
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t* last;
    size_t count;
    check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &last, nullptr, &count));
    node_ = *last;
  }

  explicit operator bool() const { return node_; }

  // Launches of the graph that are already queued keep their work.
  void assign(cudaGraphExec_t graph, Batch batch) {
    // Changing a graph delays its launch, and an allocator tends to give the same addresses again.
    if (batch == batch_) return;
    void* argument = &batch;
    const cudaKernelNodeParams launch{(void*)copy_tensors, batch.starts[Batch::kSize],
                                      Batch::kThreads, 0, &argument};
    check(cudaGraphExecKernelNodeSetParams(graph, node_, &launch));
    batch_ = batch;
  }

 private:
  cudaGraphNode_t node_ = nullptr;
  Batch batch_{};
};

}  // namespace serving
