// Serves the VM's allocations from the model's pool during a capture.
//
// TVM takes tensors from a pool of the process, and its kernels' scratch from a pool of the thread.
// Both would lend a graph's memory to others. Outside a capture, every request goes on to TVM.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/runtime/c_backend_api.h>

#include "pool.h"

// The pointers through which this library's TVM code asks for scratch. Absent if it never does.
extern "C" {
extern void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int)__attribute__((weak));
extern int (*__TVMBackendFreeWorkspace)(int, int, void*) __attribute__((weak));
}

namespace serving {

// A tensor over memory that `owner` keeps.
template <typename Owner>
ffi::Tensor view_of(void* data, ffi::ShapeView shape, DLDataType dtype, DLDevice device,
                    Owner owner) {
  struct Borrow {
    void* data;
    Owner owner;
    void AllocData(DLTensor* tensor) { tensor->data = data; }
    void FreeData(DLTensor*) {}
  };
  return ffi::Tensor::FromNDAlloc(Borrow{data, std::move(owner)}, shape, dtype, device);
}

// The arguments are the VM, a shape, the index of a device, a dtype and a scope.
inline void alloc_storage(ffi::PackedArgs arguments, ffi::Any* storage) {
  static const auto tvms_own = ffi::Function::GetGlobalRequired("vm.builtin.alloc_storage");
  Pool* pool = Pool::current;
  if (!pool || arguments[2].cast<int>() != 0) return tvms_own.CallPacked(arguments, storage);
  const auto shape = arguments[1].cast<ffi::Shape>();
  const auto dtype = arguments[3].cast<DLDataType>();
  const auto block = pool->lend(ffi::GetDataSize(shape.Product(), dtype));
  *storage = view_of(block.get(), shape, dtype, pool->device, block);
}

// The arguments are a storage, an offset in bytes, a shape and a dtype.
inline void alloc_tensor(ffi::PackedArgs arguments, ffi::Any* tensor) {
  static const auto tvms_own = ffi::Function::GetGlobalRequired("vm.builtin.alloc_tensor");
  const auto storage = arguments[0].as<ffi::Tensor>();
  if (!storage) return tvms_own.CallPacked(arguments, tensor);
  const auto offset = arguments[1].cast<size_t>();
  const auto shape = arguments[2].cast<ffi::Shape>();
  const auto dtype = arguments[3].cast<DLDataType>();
  TVM_FFI_ICHECK_LE(offset + ffi::GetDataSize(shape.Product(), dtype), ffi::GetDataSize(*storage));
  void* data = static_cast<char*>(storage->data_ptr()) + offset;
  *tensor = view_of(data, shape, dtype, storage->device(), *storage);
}

inline void* alloc_scratch(int kind, int device, uint64_t bytes, int code, int bits) {
  if (!Pool::current || kind != kDLCUDA) {
    return TVMBackendAllocWorkspace(kind, device, bytes, code, bits);
  }
  try {
    return Pool::current->take(bytes);
  } catch (const ffi::Error& error) {  // It must not unwind through generated code.
    ffi::details::SetSafeCallRaised(error);
    return nullptr;
  }
}

inline int free_scratch(int kind, int device, void* data) {
  if (!Pool::current || kind != kDLCUDA) return TVMBackendFreeWorkspace(kind, device, data);
  Pool::current->give_back(data);
  return 0;
}

inline void redirect_scratch() {
  if (&__TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace = alloc_scratch;
  if (&__TVMBackendFreeWorkspace) __TVMBackendFreeWorkspace = free_scratch;
}

}  // namespace serving

// The VM looks for a builtin in its own library first, and then in TVM.
#define SERVING_OVERRIDE_BUILTIN(name)                                                       \
  extern "C" TVM_FFI_DLL_EXPORT int override_##name(                                         \
      void*, const TVMFFIAny*, int32_t, TVMFFIAny*) asm("__tvm_ffi_vm.builtin." #name);      \
  int override_##name(void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) { \
    TVM_FFI_SAFE_CALL_BEGIN();                                                               \
    serving::name({reinterpret_cast<const tvm::ffi::AnyView*>(arguments), count},            \
                  reinterpret_cast<tvm::ffi::Any*>(result));                                 \
    TVM_FFI_SAFE_CALL_END();                                                                 \
  }
SERVING_OVERRIDE_BUILTIN(alloc_storage)
SERVING_OVERRIDE_BUILTIN(alloc_tensor)
