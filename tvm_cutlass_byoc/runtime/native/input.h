// One input of a model: the buffer that its graphs read, and the way of a tensor into it.
#pragma once

#include <tvm/ffi/container/tensor.h>

#include <cstring>
#include <tuple>
#include <utility>

#include "copy.cuh"
#include "manifest.h"
#include "vm_memory.h"

namespace serving {

// A tensor of the host up to this size goes through mapped memory, which saves a transfer's
// latency.
constexpr size_t kRelayBytes = 16 << 10;

inline char* address_of(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

inline ffi::ShapeView shape_of(const DLTensor& tensor) {
  return {tensor.shape, size_t(tensor.ndim)};
}

inline bool has_shape(const DLTensor& tensor, const ffi::Shape& shape) {
  return std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.ndim);
}

inline bool is_on_host(const DLTensor& tensor) { return tensor.device.device_type == kDLCPU; }

inline Copy describe_copy(const DLTensor& source, const char* data, char* target, DLDataType to,
                          bool checked = false) {
  Copy copy{data, target, shape_of(source).Product(), source.dtype, to};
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
  // `capacity` is the number of elements to reserve.
  Input(const TensorSpec& spec, int64_t capacity, DLDevice device)
      : spec_(spec), capacity_(capacity), device_(device), relay_(allocate_mapped(kRelayBytes)) {}

  // A buffer from the pool, as the VM's argument.
  ffi::Tensor buffer(const ffi::Shape& shape, Pool& pool) const {
    const auto block =
        pool.lend(ffi::GetDataSize(std::max(capacity_, shape.Product()), spec_.dtype));
    return view_of(block.get(), shape, spec_.dtype, device_, block);
  }

  // The copy that fills `buffer`. A tensor on the host must be dense, and is uploaded as it is.
  Copy stage(const DLTensor& tensor, char* buffer, Range range, cudaStream_t stream) {
    const bool converts = tensor.dtype != spec_.dtype;
    if (converts && !(is_number(tensor.dtype) && is_number(spec_.dtype))) {
      fail(TVM_CUTLASS_BAD_ARGUMENT, "Input ", spec_.name, " is of a dtype that does not convert. ",
           "Pass it as ", spec_.dtype, ".");
    }
    const bool is_integer = spec_.dtype.code == kDLInt || spec_.dtype.code == kDLUInt;
    const bool checked =
        spec_.index_range || (converts && is_integer && !always_fits(tensor.dtype));
    Copy copy = describe_copy(tensor, reach(tensor, stream), buffer, spec_.dtype, checked);
    std::tie(copy.low, copy.high) = range;
    return copy;
  }

  // `value` is at `position` among the elements of a tensor of this shape.
  [[noreturn]] void refuse(const ffi::Shape& shape, Range range, int64_t position,
                           double value) const {
    std::vector<int64_t> index(shape.size());
    for (size_t axis = shape.size(); axis--; position /= shape[axis]) {
      index[axis] = position % shape[axis];
    }
    const auto found =
        text("Input ", spec_.name, "[", joined(index), "] is ", std::isnan(value) ? NAN : value);
    if (spec_.index_range) {
      fail(TVM_CUTLASS_BAD_VALUE, found, ", but it indexes a table (such as the vocabulary) with ",
           "entries ", range.first, " to ", range.second,
           ". Use the model's own tokenizer, or mend the value.");
    }
    fail(TVM_CUTLASS_BAD_VALUE, found, ", which is no ", spec_.dtype, ". Pass whole numbers ",
         range.first, " to ", range.second, ".");
  }

 private:
  static bool is_number(DLDataType dtype) {
    return dtype.lanes == 1 && with_type(dtype, [](auto) {});
  }

  bool always_fits(DLDataType from) const {
    return from.code == kDLBool || (from.code == spec_.dtype.code && from.bits <= spec_.dtype.bits);
  }

  // Where the GPU can read the tensor.
  const char* reach(const DLTensor& tensor, cudaStream_t stream) {
    if (is_on_host(tensor)) {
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
      fail(TVM_CUTLASS_BAD_ARGUMENT, "Input ", spec_.name, " is on another device than the model. ",
           "Move it to cuda:", device_.device_id, " or to the host.");
    }
    return address_of(tensor);
  }

  const TensorSpec& spec_;
  int64_t capacity_;
  DLDevice device_;
  DeviceMemory upload_;
  MappedMemory relay_;
  size_t upload_bytes_ = 0;
};

}  // namespace serving
