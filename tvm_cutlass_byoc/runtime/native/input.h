// One input of a model: the buffer that its graphs read, and the way of a tensor into it.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/string.h>

#include <cstring>
#include <tuple>
#include <utility>

#include "copy.cuh"
#include "vm_memory.h"

namespace serving {

// A tensor of the host up to this size goes through mapped memory, which saves a transfer's
// latency.
constexpr size_t kRelayBytes = 16 << 10;

inline char* address_of(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

inline Copy describe_copy(const DLTensor& source, const char* data, char* target, DLDataType to,
                          bool checked = false) {
  Copy copy{data, target, ffi::ShapeView(source.shape, source.ndim).Product(), source.dtype, to};
  const bool dense = ffi::IsContiguous(source);
  const bool aligned = (uintptr_t(data) | uintptr_t(target)) % sizeof(uint4) == 0;
  copy.verbatim = dense && aligned && !checked && source.dtype == to;
  copy.checked = checked;
  copy.rank = dense ? 1 : source.ndim;
  copy.strides[0] = 1;
  if (!dense) {
    TVM_FFI_ICHECK_LE(source.ndim, kMaxRank);
    std::copy_n(source.shape, source.ndim, copy.shape);
    std::copy_n(source.strides, source.ndim, copy.strides);
  }
  return copy;
}

class Input {
 public:
  // The name, the dtype, the elements to reserve, and whether it indexes.
  using Spec = ffi::Tuple<ffi::String, DLDataType, int64_t, bool>;

  using Range = std::pair<int64_t, int64_t>;

  Input(const Spec& spec, DLDevice device)
      : name_(spec.get<0>()),
        dtype_(spec.get<1>()),
        capacity_(spec.get<2>()),
        indexes_(spec.get<3>()),
        device_(device),
        relay_(allocate_mapped(kRelayBytes)) {}

  // A buffer from the pool, as the VM's argument.
  ffi::Tensor buffer(const ffi::Shape& shape, Pool& pool) const {
    const auto block = pool.lend(ffi::GetDataSize(std::max(capacity_, shape.Product()), dtype_));
    return view_of(block.get(), shape, dtype_, device_, block);
  }

  // The copy that fills `buffer`. A tensor on the host must be dense, and is uploaded as it is.
  Copy stage(const DLTensor& tensor, char* buffer, Range range, cudaStream_t stream) {
    const bool converts = tensor.dtype != dtype_;
    if (converts && !(is_number(tensor.dtype) && is_number(dtype_))) {
      TVM_FFI_THROW(CutlassError) << "Input " << name_ << " is of a dtype that does not convert. "
                                  << "Pass it as " << dtype_ << ".";
    }
    const bool is_integer = dtype_.code == kDLInt || dtype_.code == kDLUInt;
    const bool checked = indexes_ || (converts && is_integer && !always_fits(tensor.dtype));
    Copy copy = describe_copy(tensor, reach(tensor, stream), buffer, dtype_, checked);
    std::tie(copy.low, copy.high) = range;
    return copy;
  }

 private:
  static bool is_number(DLDataType dtype) {
    return dtype.lanes == 1 && with_type(dtype, [](auto) {});
  }

  bool always_fits(DLDataType from) const {
    return from.code == kDLBool || (from.code == dtype_.code && from.bits <= dtype_.bits);
  }

  // Where the GPU can read the tensor.
  const char* reach(const DLTensor& tensor, cudaStream_t stream) {
    if (tensor.device.device_type == kDLCPU) {
      if (const size_t bytes = ffi::GetDataSize(tensor); bytes <= kRelayBytes) {
        return static_cast<char*>(std::memcpy(relay_.get(), address_of(tensor), bytes));
      }
      if (const size_t bytes = ffi::GetDataSize(tensor); bytes > upload_bytes_) {
        const size_t room = capacity_ ? ffi::GetDataSize(capacity_, tensor.dtype) : 2 * bytes;
        upload_ = allocate(room);
        upload_bytes_ = room;
      }
      check(cudaMemcpyAsync(upload_.get(), address_of(tensor), ffi::GetDataSize(tensor),
                            cudaMemcpyHostToDevice, stream));
      return static_cast<char*>(upload_.get());
    }
    // Every GPU can read managed and pinned memory.
    const DLDeviceType type = tensor.device.device_type;
    const bool is_local = type == kDLCUDA && tensor.device.device_id == device_.device_id;
    if (!is_local && type != kDLCUDAManaged && type != kDLCUDAHost) {
      TVM_FFI_THROW(CutlassError) << "Input " << name_ << " is on another device than the model. "
                                  << "Move it to cuda:" << device_.device_id << " or to the host.";
    }
    return address_of(tensor);
  }

  ffi::String name_;
  DLDataType dtype_;
  int64_t capacity_;
  bool indexes_;
  DLDevice device_;
  DeviceMemory upload_;
  MappedMemory relay_;
  size_t upload_bytes_ = 0;
};

}  // namespace serving
