// A loaded model: its weights, and a CUDA graph for each of the shapes that it met last. Python's
// `load` and the C API both call it, and each holds a lock of its own over a call.
#pragma once

#include <malloc.h>
#include <tvm/ffi/extra/module.h>

#include <list>
#include <numeric>

#include "foreign.h"
#include "session.cuh"
#include "weights.h"

namespace serving {

constexpr size_t kMaxGraphs = 128, kGraphsATrim = 16;

inline cudaStream_t current_stream(DLDevice device) {
  return static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device.device_id));
}

inline ffi::Function function_of(const ffi::Module& module, const char* name) {
  const auto get = ffi::Function::GetGlobalRequired("ffi.ModuleGetFunction");
  return get(module, name, false).cast<ffi::Function>();
}

inline ffi::Module start_machine(const ffi::Module& library, DLDevice device) {
  const auto machine = function_of(library, "vm_load_executable")().cast<ffi::Module>();
  // The naive allocator frees at once, so weights that were only merged do not stay.
  constexpr int kNaive = 1;
  function_of(machine, "vm_initialization")(int(device.device_type), device.device_id, kNaive,
                                            int(kDLCPU), 0, kNaive);
  return machine;
}

class Model {
 public:
  // `weights` are as `upload_weights` takes them, or None if each capture brings borrowed ones.
  Model(ffi::Module machine, std::shared_ptr<Session> session, const ffi::Any& weights)
      : machine_(machine), session_(session), manifest_(session->manifest) {
    if (weights == nullptr) return;
    const DLDevice device = session->device;
    ffi::CUDADeviceGuard guard(device.device_id);
    const auto originals =
        upload_weights(manifest_.weights, weights, device, current_stream(device));
    const ffi::Any prepared = call(function_of(machine_, "prepare_weights"), originals);
    if (prepared != nullptr) weights_ = prepared.cast<ffi::Array<ffi::Any>>();
    check(cudaStreamSynchronize(current_stream(device)));
    // The extreme shapes allocate all the memory and load most kernels, so others start quickly.
    if (manifest_.grows) return;
    capture(manifest_.largest_shapes());
    capture(manifest_.smallest_shapes());
  }

  // A model of other weights that shares this one's memory, and so must take turns with it.
  Model with_weights(const ffi::Any& weights) const { return {machine_, session_, weights}; }

  DLDevice device() const { return session_->device; }

  // Makes the graph of these shapes the current one.
  void capture(const Shapes& shapes, const ffi::Optional<ffi::Array<ffi::Any>>& borrowed = {}) {
    if (select([&](const Replay& each) { return each.has_shapes(shapes); })) return;
    const Sizes sizes = manifest_.check_shapes(shapes);
    graphs_.push_front(session_->capture(shapes, sizes, borrowed.value_or(weights_)));
    graphs_.front().number = ++captures_;
    if (graphs_.size() <= kMaxGraphs) return;
    graphs_.pop_back();
    // A graph's memory goes back to the arena of the thread that made it, and each would keep it.
    if (captures_ % kGraphsATrim == 0) malloc_trim(0);
  }

  const Shapes& output_shapes() const { return graphs_.front().output_shapes; }

  // Starts a call, and returns the number of its graph, or 0 if no graph takes these tensors.
  int64_t launch(const Tensors& inputs) {
    return select([&](const Replay& each) { return each.takes(inputs); }) ? start({inputs}) : 0;
  }

  // As `launch`, for blocks on the host that each stand for an input of this shape.
  int64_t launch_packed(const ffi::Shape& shape, const Tensors& blocks) {
    const Shapes shapes(blocks.size(), shape);
    const bool has_graph = select([&](const Replay& each) { return each.has_shapes(shapes); });
    return has_graph ? start({blocks, true}) : 0;
  }

  void collect(bool is_queued, const Tensors& outputs) {
    session_->collect(graphs_.front(), is_queued, outputs);
  }

  void synchronize() { session_->synchronize(); }
  bool drain() const { return session_->drain(); }

  // A whole call of the C API, which has checked the counts and that each tensor has a shape.
  void run(const DLTensor* first_input, const DLTensor* first_output, cudaStream_t stream) {
    ffi::CUDADeviceGuard guard(device().device_id);
    Tensors inputs(manifest_.inputs.size()), outputs(manifest_.outputs.size());
    std::iota(inputs.begin(), inputs.end(), first_input);
    std::iota(outputs.begin(), outputs.end(), first_output);
    if (!select([&](const Replay& each) { return each.takes(inputs); })) {
      require_no_capture(stream);  // Making a graph would break the caller's capture.
      Shapes shapes;
      for (const DLTensor* input : inputs) shapes.push_back(shape_of(*input));
      capture(shapes);
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_memory(*inputs[i], "Input", manifest_.inputs[i], device());
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      check_output(*outputs[i], manifest_.outputs[i], output_shapes()[i], *first_output);
      check_memory(*outputs[i], "Output", manifest_.outputs[i], device());
    }
    const bool is_queued = !is_on_host(*first_output);
    session_->launch(graphs_.front(), {inputs}, stream, is_queued, outputs);
    collect(is_queued, outputs);
  }

 private:
  int64_t start(const Inputs& inputs) {
    session_->launch(graphs_.front(), inputs, current_stream(device()));
    return graphs_.front().number;
  }

  template <typename Predicate>
  bool select(Predicate fits) {
    const auto found = std::find_if(graphs_.begin(), graphs_.end(), fits);
    if (found != graphs_.end()) graphs_.splice(graphs_.begin(), graphs_, found);
    return found != graphs_.end();
  }

  ffi::Module machine_;
  ffi::Array<ffi::Any> weights_;
  std::list<Replay> graphs_;  // The most recently used is first.
  int64_t captures_ = 0;
  std::shared_ptr<Session> session_;
  const Manifest& manifest_;
};

using Functions = ffi::Map<ffi::String, ffi::Function>;

// The model's methods by name. It lives as long as any of them.
inline Functions functions_of(Model&& opened) {
  const std::shared_ptr<Model> model(new Model(std::move(opened)), [](Model* model) {
    if (!model->drain()) return;  // TVM would abort the process, as it failed to free memory.
    int callers = model->device().device_id, own = callers;
    cudaGetDevice(&callers);
    delete model;  // TVM sets the device as it frees memory.
    if (callers != own) cudaSetDevice(callers);
  });
  auto tensors = [](ffi::PackedArgs arguments) {
    Tensors all(arguments.size());
    for (int i = 0; i < arguments.size(); ++i) {
      if (arguments[i] != nullptr) all[i] = arguments[i].cast<DLTensor*>();
    }
    return all;
  };
  auto launch = [=](ffi::PackedArgs inputs, ffi::Any* number) {
    const Tensors all = tensors(inputs);
    *number = std::count(all.begin(), all.end(), nullptr) ? 0 : model->launch(all);
  };
  auto launch_packed = [=](ffi::PackedArgs arguments, ffi::Any* number) {
    const ffi::Shape shape{arguments[0].cast<int64_t>(), arguments[1].cast<int64_t>()};
    *number = model->launch_packed(shape, tensors(arguments.Slice(2)));
  };
  auto collect = [=](ffi::PackedArgs arguments, ffi::Any*) {
    model->collect(arguments[0].cast<bool>(), tensors(arguments.Slice(1)));
  };
  auto capture = [=](ffi::Array<ffi::Shape> shapes, ffi::Optional<ffi::Array<ffi::Any>> borrowed) {
    model->capture({shapes.begin(), shapes.end()}, borrowed);
  };
  auto output_shapes = [=] { return ffi::Array<ffi::Shape>(model->output_shapes()); };
  auto run = [=](void* inputs, void* outputs, void* stream) {
    model->run((DLTensor*)inputs, (DLTensor*)outputs, (cudaStream_t)stream);
  };
  auto with_weights = [=](ffi::Any weights) { return functions_of(model->with_weights(weights)); };
  return {{"launch", ffi::Function::FromPacked(launch)},
          {"launch_packed", ffi::Function::FromPacked(launch_packed)},
          {"collect", ffi::Function::FromPacked(collect)},
          {"capture", ffi::Function::FromTyped(capture)},
          {"output_shapes", ffi::Function::FromTyped(output_shapes)},
          {"run", ffi::Function::FromTyped(run)},
          {"synchronize", ffi::Function::FromTyped([=] { model->synchronize(); })},
          {"with_weights", ffi::Function::FromTyped(with_weights)}};
}

// A model whose graphs `collect` their outputs serves `run`, and any other `launch`.
inline Functions open_model(const Manifest& manifest, ffi::Module machine, DLDevice device,
                            const ffi::Any& weights, bool collects) {
  const auto session =
      std::make_shared<Session>(manifest, function_of(machine, "main"), device, collects);
  return functions_of({machine, session, weights});
}

}  // namespace serving
