// libtvm_cutlass.so. It turns errors into statuses; the work is that of ../model.h, in model.so.
#include "tvm_cutlass.h"

#include <deque>
#include <memory>

#include "../manifest.h"
#include "library.h"

using namespace serving;

namespace {

thread_local std::string last_error;

template <typename Work>
tvm_cutlass_status guarded(Work work) {
  try {
    return work(), TVM_CUTLASS_OK;
  } catch (const ffi::Error& error) {
    return last_error = error.message(), status_of(error);
  } catch (const std::bad_alloc&) {
    return last_error = "Out of memory.", TVM_CUTLASS_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    return last_error = error.what(), TVM_CUTLASS_FAILED;
  }
}

void require(const void* pointer, const char* name) {
  if (!pointer) fail(TVM_CUTLASS_BAD_ARGUMENT, "`", name, "` is a null pointer.");
}

void require_tensors(const DLTensor* tensors, size_t count, const std::vector<TensorSpec>& specs,
                     const char* name) {
  if (count != specs.size()) {
    fail(TVM_CUTLASS_BAD_ARGUMENT, "The model has ", specs.size(), " ", name, ", but ", count,
         " were given.");
  }
  if (count) require(tensors, name);
  for (size_t i = 0; i < count; ++i) {
    if (tensors[i].ndim < 0 || tensors[i].ndim > 64) {
      fail(TVM_CUTLASS_BAD_SHAPE, name, "[", i, "].ndim is ", tensors[i].ndim, ", but ",
           specs[i].name, " has ", specs[i].shape.size(), " dimensions.");
    }
    if (tensors[i].ndim && !tensors[i].shape) {
      fail(TVM_CUTLASS_BAD_ARGUMENT, name, "[", i, "].shape is a null pointer.");
    }
  }
}

// A spec, with the arrays that it points to.
struct Described {
  Described(const TensorSpec& tensor, ffi::Shape least, ffi::Shape most)
      : least(least), most(most) {
    for (const Axis& axis : tensor.shape) {
      names.push_back(axis.dimension ? axis.dimension->c_str() : nullptr);
    }
    spec = {tensor.name.c_str(), tensor.dtype, int32_t(names.size()),
            least.data(),        most.data(),  names.data()};
  }

  ffi::Shape least, most;
  std::vector<const char*> names;
  tvm_cutlass_spec spec;
};

const tvm_cutlass_spec* spec_at(const std::deque<Described>& all, size_t index) {
  return index < all.size() ? &all[index].spec : nullptr;
}

}  // namespace

struct tvm_cutlass_model {
  tvm_cutlass_model(const std::string& folder, const std::string& source, int device)
      : manifest(source, folder + "/manifest.json") {
    const ffi::Module library = open_library(folder + "/model.so", manifest.library_sha256);
    const auto open = library->GetFunction("tvm_cutlass_open_model", true);
    if (!open) fail(TVM_CUTLASS_BAD_FOLDER, folder, " is of another release. Compile it again.");
    const ffi::Bytes weights(folder + "/weights.safetensors");
    methods =
        (*open)(library, source, device, weights, /*collects=*/true).cast<decltype(methods)>();
    run = methods["run"];
    const Shapes least = manifest.smallest_shapes(), most = manifest.largest_shapes();
    for (size_t i = 0; i < least.size(); ++i) {
      inputs.emplace_back(manifest.inputs[i], least[i], most[i]);
    }
    const auto smallest = output_shapes(least), largest = output_shapes(most);
    for (size_t i = 0; i < manifest.outputs.size(); ++i) {
      outputs.emplace_back(manifest.outputs[i], smallest[i], largest[i]);
    }
  }

  ffi::Array<ffi::Shape> output_shapes(const Shapes& shapes) {
    const std::lock_guard<std::mutex> guard(lock);
    methods["capture"](ffi::Array<ffi::Shape>(shapes), nullptr);
    return methods["output_shapes"]().cast<ffi::Array<ffi::Shape>>();
  }

  const Manifest manifest;
  std::deque<Described> inputs, outputs;
  ffi::Map<ffi::String, ffi::Function> methods;
  ffi::Function run;
  std::mutex lock;
};

tvm_cutlass_status tvm_cutlass_open(const char* folder, int device, tvm_cutlass_model** model) {
  return guarded([&] {
    require(model, "model");
    *model = nullptr;
    require(folder, "folder");
    const std::string path = *folder ? folder : ".";
    auto manifest = [&] { return std::string(MappedFile(path + "/manifest.json").bytes()); };
    // A compile may replace the model while it is read. Its manifest then changes too.
    while (true) {
      const std::string source = manifest();
      try {
        auto opened = std::make_unique<tvm_cutlass_model>(path, source, device);
        if (manifest() == source) return void(*model = opened.release());
      } catch (const ffi::Error&) {
        if (manifest() == source) throw;
      }
    }
  });
}

void tvm_cutlass_close(tvm_cutlass_model* model) { delete model; }

size_t tvm_cutlass_input_count(const tvm_cutlass_model* model) {
  return model ? model->inputs.size() : 0;
}

size_t tvm_cutlass_output_count(const tvm_cutlass_model* model) {
  return model ? model->outputs.size() : 0;
}

const tvm_cutlass_spec* tvm_cutlass_input(const tvm_cutlass_model* model, size_t index) {
  return model ? spec_at(model->inputs, index) : nullptr;
}

const tvm_cutlass_spec* tvm_cutlass_output(const tvm_cutlass_model* model, size_t index) {
  return model ? spec_at(model->outputs, index) : nullptr;
}

tvm_cutlass_status tvm_cutlass_output_shape(tvm_cutlass_model* model, const DLTensor* inputs,
                                            size_t input_count, size_t index, int64_t* shape) {
  return guarded([&] {
    require(model, "model");
    require_tensors(inputs, input_count, model->manifest.inputs, "inputs");
    const tvm_cutlass_spec* output = spec_at(model->outputs, index);
    if (!output) fail(TVM_CUTLASS_BAD_ARGUMENT, "The model has no output ", index, ".");
    if (output->ndim) require(shape, "shape");
    Shapes shapes;
    for (const DLTensor* each = inputs; each != inputs + input_count; ++each) {
      shapes.emplace_back(each->shape, each->shape + each->ndim);
    }
    const ffi::Shape found = model->output_shapes(shapes)[index];
    std::copy_n(found.begin(), output->ndim, shape);
  });
}

tvm_cutlass_status tvm_cutlass_run(tvm_cutlass_model* model, const DLTensor* inputs,
                                   size_t input_count, const DLTensor* outputs, size_t output_count,
                                   CUstream_st* stream) {
  return guarded([&] {
    require(model, "model");
    require_tensors(inputs, input_count, model->manifest.inputs, "inputs");
    require_tensors(outputs, output_count, model->manifest.outputs, "outputs");
    const std::lock_guard<std::mutex> guard(model->lock);
    model->run((void*)inputs, (void*)outputs, (void*)stream);
  });
}

tvm_cutlass_status tvm_cutlass_synchronize(tvm_cutlass_model* model) {
  return guarded([&] {
    require(model, "model");
    const std::lock_guard<std::mutex> guard(model->lock);
    model->methods["synchronize"]();
  });
}

const char* tvm_cutlass_last_error(void) { return last_error.c_str(); }
