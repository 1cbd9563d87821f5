// Stands in for profiler/native/harness.cu on an RPC server with no GPU. Every graph takes 1 ms.
// The first candidate to run does FAULT, once, and leaves the file MARK.
#include <fcntl.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>
#include <unistd.h>

#include "profiler/native/ending.h"

using tvm::ffi::Bytes;
using tvm::ffi::String;

int64_t find(String path, String) {
  if (access(path.c_str(), R_OK)) TVM_FFI_THROW(RuntimeError) << path << " was not uploaded";
  return 1;
}

void run(Bytes) {
  static int runs = 0;  // The first is the plainest kernel's.
  if (++runs == 2 && open(MARK, O_CREAT | O_EXCL, 0600) >= 0) FAULT;
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(find, find);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gpu, [] { return String("90 Remote GPU"); });
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate, [](int64_t) { return int64_t(1) << 40; });
TVM_FFI_DLL_EXPORT_TYPED_FUNC(release, [] {});
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fill, [](int64_t, int64_t, String, double, bool) {});
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mismatches, [](int64_t, int64_t, int64_t, String) { return 0; });
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(record, [](Bytes) { return 0; });
TVM_FFI_DLL_EXPORT_TYPED_FUNC(replay, [](int64_t, int64_t) { return 1e-3; });
