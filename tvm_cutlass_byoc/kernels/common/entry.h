// What a partition's generated entry point is written in: it checks the arguments of a tvm-ffi
// call, and offers them to kernels. Host code only.
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <climits>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "kernels/common/call.h"

namespace tvm_cutlass {

struct Choice {
  Kernel* kernel;
  int64_t runtime_setting;
};

class Arguments {
 public:
  Arguments(TVMFFIAny const* values, int count, int expected) : values_(values) {
    require(count == expected, "it takes ", expected, " arguments, not ", count);
  }

  // The value of a symbolic dimension.
  int64_t symbol(int argument, int axis, char const* name, int64_t low, int64_t high) const {
    Sizes const sizes = sizes_of(argument);
    require(axis < sizes.count, "argument ", argument, " has too few axes");
    int64_t const size = sizes.values[axis];
    require(low <= size && size <= high, name, " is ", size, ", but this build takes ", low, " to ",
            high, "; compile it with a wider range");
    return size;
  }

  void expect(int argument, std::initializer_list<int64_t> shape) const {
    Sizes const sizes = sizes_of(argument);
    require(
        sizes.count == int(shape.size()) && std::equal(shape.begin(), shape.end(), sizes.values),
        "argument ", argument, " has the wrong shape");
  }

  void expect(int argument, std::initializer_list<int64_t> shape, DLDataTypeCode code, int bits) {
    expect(argument, shape);
    DLTensor const& given = tensor(argument);
    require(given.dtype.code == code && given.dtype.bits == bits, "argument ", argument,
            " has the wrong dtype");
    if (device_ < 0) device_ = given.device.device_id;
    require(given.device.device_type == kDLCUDA && given.device.device_id == device_, "argument ",
            argument, " is not on the GPU of the call");
    require(is_contiguous(given), "argument ", argument, " is not contiguous");
  }

  void* data(int argument, int64_t offset_bytes = 0) const {
    return static_cast<char*>(tensor(argument).data) + tensor(argument).byte_offset + offset_bytes;
  }

  // Launches the first kernel that does not decline. The last operand is an output.
  template <int Count>
  void launch(Operand const (&operands)[Count], Call call, std::initializer_list<Choice> choices) {
    require(offer(operands, call, choices),
            "no kernel takes these tensors; each must start on a multiple of "
            "16 bytes, as those that TVM and PyTorch allocate do");
  }

  // Does as `launch` does, but returns false if every kernel declines.
  template <int Count>
  bool offer(Operand const (&operands)[Count], Call call, std::initializer_list<Choice> choices) {
    for (int64_t size : operands[Count - 1].size)
      if (size == 0) return true;
    for (Operand const& operand : operands)
      for (int64_t size : operand.size)
        require(size <= kMaxSize, "an axis of ", size, " elements is past the limit of ", kMaxSize);
    call.operands = operands;
    call.stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device_));
    cudaError_t status = cudaSetDevice(device_);
    for (Choice const& choice : choices) {
      if (status != cudaSuccess && status != kDeclined) break;
      call.runtime_setting = choice.runtime_setting;
      if ((status = choice.kernel(call)) == cudaSuccess) return true;
    }
    cudaGetLastError();
    if (status == cudaErrorUnsupportedPtxVersion) {
      int driver = 0;
      cudaDriverGetVersion(&driver);
      require(false, "it was built for sm_", TVM_CUTLASS_SM, " by nvcc ", release(CUDART_VERSION),
              ", so this GPU runs its PTX, and the driver reads only that of CUDA ",
              release(driver), " or earlier; build it with this GPU's sm, or update the driver");
    }
    require(status != cudaErrorNoKernelImageForDevice, "it was built for sm_", TVM_CUTLASS_SM,
            ", which this GPU cannot run; build it again with this GPU's sm");
    require(status == kDeclined, "CUDA reports: ", cudaGetErrorString(status));
    return false;
  }

 private:
  // Kernels count rows and columns in an int, up to a few tiles past the edge.
  static constexpr int64_t kMaxSize = INT_MAX - 65535;

  struct Sizes {
    int64_t const* values;
    int count;
  };

  static std::string text(char const* words) { return words; }
  static std::string text(std::string const& words) { return words; }
  static std::string text(int64_t number) { return std::to_string(number); }
  static std::string release(int code) { return text(code / 1000) + "." + text(code % 1000 / 10); }

  template <class... Parts>
  static void require(bool condition, Parts... parts) {
    if (!condition) throw std::runtime_error((text(parts) + ...));
  }

  static bool is_contiguous(DLTensor const& tensor) {
    bool contiguous = true;
    int64_t stride = 1;
    for (int axis = tensor.ndim - 1; tensor.strides && axis >= 0; stride *= tensor.shape[axis--])
      contiguous &= tensor.shape[axis] == 1 || tensor.strides[axis] == stride;
    return contiguous || stride == 0;
  }

  DLTensor const& tensor(int argument) const {
    TVMFFIAny const& value = values_[argument];
    if (value.type_index == kTVMFFIDLTensorPtr) return *static_cast<DLTensor*>(value.v_ptr);
    require(value.type_index == kTVMFFITensor, "argument ", argument, " is not a tensor");
    return *TVMFFITensorGetDLTensorPtr(value.v_obj);
  }

  Sizes sizes_of(int argument) const {
    if (values_[argument].type_index != kTVMFFIShape)
      return {tensor(argument).shape, tensor(argument).ndim};
    TVMFFIShapeCell const* shape = TVMFFIShapeGetCellPtr(values_[argument].v_obj);
    return {shape->data, int(shape->size)};
  }

  TVMFFIAny const* values_;
  int device_ = -1;
};

// Runs `body`, and reports its failure as tvm-ffi wants it.
template <class Body>
int guarded(char const* label, Body body) {
  try {
    body();
    return 0;
  } catch (std::exception const& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", (std::string(label) + ": " + error.what()).c_str());
    return -1;
  }
}

}  // namespace tvm_cutlass
