// Loads TVM's runtime and a model's library into a process that has no Python.
#pragma once

#include <dlfcn.h>
#include <tvm/ffi/extra/module.h>

#include <map>
#include <mutex>

#include "../files.h"
#include "sha256.h"

namespace serving {

// A model's library finds their symbols only if they are global. TVM's CUDA runtime needs the
// driver, so linking it would keep a program from starting on a machine with no GPU.
inline void load_tvm() {
  for (const char* name : {"libtvm_ffi.so", "libtvm_runtime.so", "libtvm_runtime_cuda.so"}) {
    if (dlopen(name, RTLD_NOW | RTLD_GLOBAL)) continue;
    const std::string cause = dlerror();
    if (cause.find("libcuda.so") != std::string::npos) {
      fail(TVM_CUTLASS_NO_GPU, "This needs an NVIDIA GPU, but no NVIDIA driver is installed.");
    }
    fail(TVM_CUTLASS_FAILED, "TVM's runtime does not load: ", cause, ". Copy all of lib/ again.");
  }
}

// Each distinct library is loaded once and stays loaded. It is loaded from a copy in memory, so its
// file may be overwritten at any time, and dlopen never answers with an earlier build.
inline ffi::Module open_library(const std::string& path, const std::string& digest) {
  static std::mutex lock;
  static auto& opened = *new std::map<std::string, ffi::Module>;  // It must outlast every model.
  const std::string content(MappedFile(path).bytes());
  if (sha256(content) != digest) {
    fail(TVM_CUTLASS_BAD_FOLDER, path, " is truncated or from another build.", kCopyAgain);
  }
  const std::lock_guard<std::mutex> guard(lock);
  if (const auto found = opened.find(digest); found != opened.end()) return found->second;
  load_tvm();
  // The copy stays open, which keeps its name from any later library.
  const int copy = memfd_create("model.so", MFD_CLOEXEC);
  if (copy < 0 || write(copy, content.data(), content.size()) != ssize_t(content.size())) {
    const std::string cause = std::strerror(errno);
    close(copy);
    fail(TVM_CUTLASS_FAILED, "Cannot copy ", path, " into memory: ", cause, ".");
  }
  const std::string alias = text("/proc/self/fd/", copy);
  if (!dlopen(alias.c_str(), RTLD_LAZY)) {
    close(copy);
    fail(TVM_CUTLASS_BAD_FOLDER, path, " does not load on this machine: ", dlerror(),
         ". Compile the model again on a machine with this CPU and no newer a Linux.");
  }
  const auto load = ffi::Function::GetGlobalRequired("ffi.Module.load_from_file.so");
  return opened.emplace(digest, load(alias, "so").cast<ffi::Module>()).first->second;
}

}  // namespace serving
