// Uploads a model's weights, from arrays or from its mapped safetensors file.
#pragma once

#include <set>

#include "manifest.h"
#include "vm_memory.h"

namespace serving {

inline std::string safetensors_name(DLDataType dtype) {
  switch (dtype.code) {
    case kDLBool:
      return "BOOL";
    case kDLBfloat:
      return "BF16";
    case kDLFloat8_e4m3fn:
      return "F8_E4M3";
    case kDLFloat8_e5m2:
      return "F8_E5M2";
  }
  return text(dtype.code == kDLInt ? "I" : dtype.code == kDLUInt ? "U" : "F", int(dtype.bits));
}

inline size_t bytes_of(const TensorSpec& weight) {
  return ffi::GetDataSize(weight.shape_at({}).Product(), weight.dtype);
}

// CUDA has read the host's memory by the time that this returns.
inline ffi::Tensor upload(const TensorSpec& weight, const void* data, DLDevice device,
                          cudaStream_t stream) {
  const std::shared_ptr<void> block = allocate(bytes_of(weight));
  check(cudaMemcpyAsync(block.get(), data, bytes_of(weight), cudaMemcpyHostToDevice, stream));
  return view_of(block.get(), weight.shape_at({}), weight.dtype, device, block);
}

// Where each weight starts in a safetensors file: a length, a header of JSON, and the data.
inline std::vector<const char*> locate_weights(const std::vector<TensorSpec>& weights,
                                               std::string_view file, const std::string& path) {
  auto require = [](bool holds, const std::string& fault) {
    if (!holds) throw ffi::Error("ValueError", fault, "");
  };
  auto refuse = [&](const std::string& fault) {
    fail(TVM_CUTLASS_BAD_FOLDER, "The weights in ", path, " do not fit the model: ", fault, ".",
         kCopyAgain, " Python's `load` takes other weights as `weights`.");
  };
  uint64_t length = 0;
  file.remove_prefix(file.copy(reinterpret_cast<char*>(&length), sizeof(length)));
  require(length <= file.size(), "it ends within its header");
  const Json header = Json::parse(file.substr(0, length));
  file.remove_prefix(length);

  std::vector<const char*> starts;
  size_t total = 0;
  std::set<std::string> known = {"__metadata__"};
  for (const TensorSpec& weight : weights) {
    const Json stored = header[*known.insert(weight.name).first];
    if (!stored) refuse(weight.name + " is missing");
    const auto found =
        text(stored["dtype"].as<std::string>(), " ", spelt(stored["shape"].integers()));
    const auto wanted = text(safetensors_name(weight.dtype), " ", spelt(weight.shape));
    if (found != wanted) refuse(text(weight.name, " is ", found, ", not ", wanted));
    const auto [start, end] = range_from(stored["data_offsets"]);
    require(0 <= start && start <= end && end <= int64_t(file.size()) &&
                size_t(end - start) == bytes_of(weight),
            "it does not hold all of " + weight.name);
    starts.push_back(file.data() + start), total += end - start;
  }
  for (const std::string& name : header.keys()) {
    if (!known.count(name)) refuse(name + " is not a weight of the model");
  }
  require(total == file.size(), "its tensors do not end with it");
  return starts;
}

// `source` is the path of a file as bytes, or the address of each weight as a dense array.
inline std::vector<ffi::Any> upload_weights(const std::vector<TensorSpec>& weights,
                                            const ffi::Any& source, DLDevice device,
                                            cudaStream_t stream) {
  std::optional<MappedFile> file;
  std::vector<const char*> starts;
  if (const auto name = source.try_cast<ffi::Bytes>()) {
    const std::string path = *name;
    file.emplace(path);
    starts = reading(path, [&] { return locate_weights(weights, file->bytes(), path); });
  } else {
    for (int64_t address : source.cast<ffi::Shape>()) starts.push_back((const char*)address);
  }
  std::vector<ffi::Any> tensors;
  for (size_t i = 0; i < weights.size(); ++i) {
    tensors.push_back(upload(weights[i], starts.at(i), device, stream));
    if (file) file->forget_pages();
  }
  return tensors;
}

}  // namespace serving
