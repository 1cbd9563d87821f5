// Maps the files of a compiled folder, and reads their JSON.
#pragma once

#include <fcntl.h>
#include <locale.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/function.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "errors.h"

namespace serving {

constexpr char kCopyAgain[] = " Copy the whole folder again, or compile the model again.";

class MappedFile {
 public:
  explicit MappedFile(const std::string& path) {
    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status{};
    if (file >= 0 && fstat(file, &status) == 0) {
      size_ = status.st_size;
      data_ = size_ ? mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
    }
    const int cause = errno;
    if (file >= 0) close(file);
    if (data_ == MAP_FAILED) {
      fail(TVM_CUTLASS_BAD_FOLDER, "Cannot read ", path, ": ", std::strerror(cause), ".",
           kCopyAgain);
    }
    if (bytes().rfind("version https://git-lfs.", 0) == 0) {
      munmap(data_, size_);
      fail(TVM_CUTLASS_BAD_FOLDER, path, " is a Git LFS pointer, and not the file that it stands ",
           "for. Run `git lfs pull` in its repository.");
    }
  }
  MappedFile(const MappedFile&) = delete;
  ~MappedFile() { munmap(data_, size_); }

  std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }

  // The pages that were read no longer count as this process's memory.
  void forget_pages() const { madvise(data_, size_, MADV_DONTNEED); }

 private:
  void* data_ = MAP_FAILED;
  size_t size_ = 0;
};

// A value of JSON. Reading it as another type throws.
class Json {
 public:
  static Json parse(std::string_view source) {
    require_shallow(source);
    // The parser reads a decimal point as the thread's locale spells it.
    static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
    const std::shared_ptr<void> restore(uselocale(plain), [](locale_t own) { uselocale(own); });
    const auto parser = ffi::Function::GetGlobalRequired("ffi.json.Parse");
    return Json(parser(ffi::String(source.data(), source.size())));
  }

  explicit operator bool() const { return value_ != nullptr; }

  template <typename T>
  T as() const {
    return value_.cast<T>();
  }

  // A field that is absent is null.
  Json operator[](const std::string& key) const {
    return Json(as<Object>().Get(ffi::String(key)).value_or(ffi::Any()));
  }
  Json at(size_t index) const { return Json(as<ffi::Array<ffi::Any>>()[index]); }

  std::vector<Json> items() const {
    std::vector<Json> all;
    for (const ffi::Any& item : as<ffi::Array<ffi::Any>>()) all.push_back(Json(item));
    return all;
  }

  std::vector<int64_t> integers() const {
    std::vector<int64_t> all;
    for (const Json& item : items()) all.push_back(item.as<int64_t>());
    return all;
  }

  std::vector<std::string> keys() const {
    std::vector<std::string> all;
    for (const auto& field : as<Object>()) all.push_back(field.first.cast<std::string>());
    return all;
  }

  bool is_text() const { return value_.try_cast<ffi::String>().has_value(); }

 private:
  using Object = ffi::Map<ffi::Any, ffi::Any>;

  explicit Json(ffi::Any value) : value_(std::move(value)) {}

  // The parser recurses, so deep nesting would overflow the stack.
  static void require_shallow(std::string_view source) {
    bool is_quoted = false;
    for (size_t i = 0, depth = 0; i < source.size(); ++i) {
      is_quoted ^= source[i] == '"';
      i += source[i] == '\\';
      if (is_quoted || i == source.size()) continue;
      depth += source[i] == '[' || source[i] == '{';
      depth -= depth && (source[i] == ']' || source[i] == '}');
      if (depth > 32) throw ffi::Error("ValueError", "it is nested too deeply", "");
    }
  }

  ffi::Any value_;
};

// Calls `read`, and blames the file for any error that has no status yet.
template <typename Read>
auto reading(const std::string& path, Read read) {
  try {
    return read();
  } catch (const ffi::Error& error) {
    if (error.kind().rfind("Cutlass", 0) == 0) throw;
    fail(TVM_CUTLASS_BAD_FOLDER, path, " is truncated or damaged (", error.message(), ").",
         kCopyAgain);
  }
}

}  // namespace serving
