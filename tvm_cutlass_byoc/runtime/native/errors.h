// Errors that the user can mend. Each has a status of the C API, and is a CutlassError in Python.
#pragma once

#include <tvm/ffi/error.h>

#include <sstream>
#include <string>

#include "c/tvm_cutlass.h"

namespace serving {

namespace ffi = tvm::ffi;

// runtime/session.py registers these kinds.
inline std::string kind_of(int status) { return "CutlassError" + std::to_string(status); }

inline tvm_cutlass_status status_of(const ffi::Error& error) {
  for (int status = TVM_CUTLASS_OK + 1; status < TVM_CUTLASS_FAILED; ++status) {
    if (error.kind() == kind_of(status)) return tvm_cutlass_status(status);
  }
  const bool is_tvm_out_of_memory = error.message().find("out of memory") != std::string::npos;
  return is_tvm_out_of_memory ? TVM_CUTLASS_OUT_OF_MEMORY : TVM_CUTLASS_FAILED;
}

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  stream.precision(16);
  (stream << ... << parts);
  return stream.str();
}

template <typename Items>
std::string joined(const Items& items) {
  std::string all;
  for (const auto& item : items) all += text(all.empty() ? "" : ", ", item);
  return all;
}

// As Python writes a tuple.
template <typename Sizes>
std::string spelt(const Sizes& shape) {
  return text("(", joined(shape), shape.size() == 1 ? ",)" : ")");
}

template <typename... Parts>
[[noreturn]] void fail(tvm_cutlass_status status, const Parts&... parts) {
  throw ffi::Error(kind_of(status), text(parts...), "");
}

}  // namespace serving
