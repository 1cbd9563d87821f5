// Captures a model's VM call as a CUDA graph, and replays it.
//
// A call is `launch` and then `collect`, so that the caller allocates the outputs while the GPU
// works. A caller that has them already gives them to both, and the graph itself fills them. The
// caller holds a lock over both; an event orders calls that come on different streams.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/cuda/device_guard.h>
#include <tvm/ffi/function.h>

#include <optional>
#include <thread>
#include <utility>

#include "input.h"
#include "vm_memory.h"

namespace serving {

using Tensors = std::vector<const DLTensor*>;

struct Inputs {
  const Tensors& tensors;
  bool are_packed = false;  // Each tensor is a block, as `Copy::padded_width` describes it.
};

inline ffi::Any call(const ffi::Function& function, const std::vector<ffi::Any>& arguments) {
  const std::vector<ffi::AnyView> views(arguments.begin(), arguments.end());
  ffi::Any result;
  function.CallPacked(views.data(), views.size(), &result);
  return result;
}

inline void require_no_capture(cudaStream_t stream) {
  cudaStreamCaptureStatus capturing;
  check(cudaStreamIsCapturing(stream, &capturing));
  if (capturing != cudaStreamCaptureStatusNone) {
    fail(TVM_CUTLASS_BAD_ARGUMENT, "A loaded model replays a CUDA graph of its own, and cannot be ",
         "captured in another. Call it outside the capture.");
  }
}

// One shape's graph, and the tensors that it reads and writes. Their memory is the session's.
struct Replay {
  int64_t number;  // No other graph of its model has had it.
  Graph captured;
  // The graph's first node fills the inputs' buffers, and its last may copy the outputs.
  CopyNode staging, collecting;
  GraphExec graph;
  Shapes input_shapes;
  std::vector<char*> input_buffers;
  std::vector<Range> input_ranges;
  Shapes output_shapes;
  std::vector<DLTensor> outputs;

  bool has_shapes(const Shapes& shapes) const {
    auto is_equal = [](const ffi::Shape& a, const ffi::Shape& b) {
      return std::equal(a.begin(), a.end(), b.begin(), b.end());
    };
    return std::equal(shapes.begin(), shapes.end(), input_shapes.begin(), is_equal);
  }

  // Whether the tensors have this graph's shapes, and those on the host are dense.
  bool takes(const Tensors& tensors) const {
    for (size_t i = 0; i < input_shapes.size(); ++i) {
      if (!has_shape(*tensors[i], input_shapes[i])) return false;
      if (is_on_host(*tensors[i]) && !ffi::IsContiguous(*tensors[i])) return false;
    }
    return true;
  }
};

// The memory and the streams that the graphs of a build share.
class Session {
 public:
  const Manifest manifest;
  const DLDevice device;

  Session(const Manifest& read, ffi::Function main, DLDevice device, bool collects)
      : manifest(read),
        device(device),
        main_(main),
        collects_(collects),
        pool_(std::make_shared<Pool>(device, manifest.grows)),
        watches_(watches_of(manifest)) {
    for (const Watch& watch : watches_) is_watched_ |= bool(watch);
    redirect_scratch();
    ffi::CUDADeviceGuard guard(device.device_id);
    const Shapes largest = manifest.largest_shapes();
    for (size_t i = 0; i < largest.size(); ++i) {
      inputs_.emplace_back(manifest.inputs[i], manifest.grows ? 0 : largest[i].Product(), device);
    }
    capture_stream_ = create<Stream>(cudaStreamCreateWithFlags, cudaStreamNonBlocking);
    finished_ = create<Event>(cudaEventCreateWithFlags, cudaEventDisableTiming);
    reports_ = allocate_mapped(sizeof(Fault) + (1 + 2 * watches_.size()) * sizeof(int));
    relay_ = allocate_mapped(kRelayBytes);
    std::fill_n(overflow_flags(false), 2 * watches_.size(), 0);
    notes_ = allocate(sizeof(Notes));
    open_ledger(capture_stream_.get());
  }

  // Waits for the queued calls. False once CUDA has shut down, or a kernel has faulted.
  bool drain() const { return cudaEventSynchronize(finished_.get()) == cudaSuccess; }

  // The graph keeps only the addresses of `weights`.
  Replay capture(const Shapes& shapes, const Sizes& sizes, const ffi::Array<ffi::Any>& weights) {
    ffi::CUDADeviceGuard guard(device.device_id);
    std::vector<ffi::Any> arguments;
    Replay replay;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const ffi::Tensor buffer = inputs_[i].buffer(shapes[i], *pool_);
      replay.input_buffers.push_back(static_cast<char*>(buffer.data_ptr()));
      arguments.push_back(buffer);
    }
    arguments.insert(arguments.end(), weights.begin(), weights.end());

    ffi::Any result;
    replay.captured = record([&](cudaStream_t stream) {
      replay.staging = CopyNode(stream, false);
      result = call(main_, arguments);
      if (collects_) replay.collecting = CopyNode(stream, true);
    });
    replay.graph = create<GraphExec>(cudaGraphInstantiateWithFlags, replay.captured.get(), 0);
    replay.input_shapes = shapes;
    for (const TensorSpec& spec : manifest.inputs) {
      replay.input_ranges.push_back(spec.value_range(sizes));
    }
    auto outputs = result.as<ffi::Tensor>() ? ffi::Array<ffi::Tensor>{result.cast<ffi::Tensor>()}
                                            : result.cast<ffi::Array<ffi::Tensor>>();
    auto agrees = [](const ffi::Tensor& output, const TensorSpec& spec) {
      return output.dtype() == spec.dtype && size_t(output.ndim()) == spec.shape.size();
    };
    if (!std::equal(outputs.begin(), outputs.end(), manifest.outputs.begin(),
                    manifest.outputs.end(), agrees)) {
      fail(TVM_CUTLASS_BAD_FOLDER, "manifest.json does not list the model's outputs.", kCopyAgain);
    }
    for (const ffi::Tensor& output : outputs) {
      // The tensor itself is not kept: it would hold its block back from the other shapes.
      DLTensor& kept = replay.outputs.emplace_back(*output.GetDLTensorPtr());
      kept.shape = const_cast<int64_t*>(replay.output_shapes.emplace_back(output.shape()).data());
      kept.strides = nullptr;
    }
    return replay;
  }

  // `is_queued` and `outputs` are as `collect` takes them, and only for a graph that collects.
  void launch(Replay& replay, const Inputs& inputs, cudaStream_t stream, bool is_queued = false,
              const Tensors& outputs = {}) {
    ffi::CUDADeviceGuard guard(device.device_id);
    begin_call(stream);
    try {
      stage(replay, inputs, stream);
      if (replay.collecting) {
        const Reports reports = plan_outputs(replay, is_queued, outputs);
        replay.collecting.assign(replay.graph.get(), batch_from(collecting_, 0, reports));
      }
      check(cudaGraphLaunch(replay.graph.get(), stream));
    } catch (...) {
      abandon_call();  // The caller may now destroy its stream.
      throw;
    }
  }

  // Copies the outputs into dense tensors, which are all on the GPU or all on the host. Null stands
  // for an output that is not wanted. `is_queued` says that the caller will not wait for the GPU.
  void collect(const Replay& replay, bool is_queued, const Tensors& tensors) {
    ffi::CUDADeviceGuard guard(device.device_id);
    cudaStream_t stream = open_call_.value();
    if (replay.collecting) {
      launch_copies(collecting_, Batch::kSize, output_reports(is_queued), stream);
    } else {
      const Reports reports = plan_outputs(replay, is_queued, tensors);
      launch_copies(collecting_, 0, reports, stream);
    }
    const DLTensor* relayed = relayed_output(tensors);
    for (size_t i = 0; i < replay.outputs.size(); ++i) {
      if (!tensors[i] || !is_on_host(*tensors[i]) || relayed) continue;
      const DLTensor& from = replay.outputs[i];
      check(cudaMemcpyAsync(address_of(*tensors[i]), address_of(from), ffi::GetDataSize(from),
                            cudaMemcpyDeviceToHost, stream));
    }
    check(cudaEventRecord(finished_.get(), stream));
    open_call_.reset();
    if (!is_queued) check(cudaEventSynchronize(finished_.get()));
    if (relayed) std::memcpy(address_of(*relayed), relay_.get(), ffi::GetDataSize(*relayed));
    wait_for_staging();
    if (fault()->raised) refuse(replay, stream);
    if (!is_queued) raise_overflow(manifest, overflow_flags(false), "this call");
  }

  // Waits for the queued calls, and throws if any of them overflowed.
  void synchronize() {
    check(cudaEventSynchronize(finished_.get()));
    raise_overflow(manifest, overflow_flags(true), "a queued call");
  }

 private:
  struct Notes {
    Ledger ledger;
    unsigned ended_blocks = 0;
  };

  void stage(Replay& replay, const Inputs& given, cudaStream_t stream) {
    const Tensors& tensors = given.tensors;
    staging_.clear();
    bool is_awaited = false;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      staging_.push_back(
          inputs_[i].stage(*tensors[i], replay.input_buffers[i], replay.input_ranges[i], stream));
      if (given.are_packed) staging_.back().pad_to(replay.input_shapes[i], address_of(*tensors[i]));
      staging_.back().watch = watches_[i];
      is_awaited |= staging_.back().checked || is_on_host(*tensors[i]);
    }
    *fault() = {}, *is_staged() = !is_awaited;
    Reports reports{fault(), {&notes()->ledger}, &notes()->ended_blocks};
    launch_copies(staging_, Batch::kSize, reports, stream);
    if (is_awaited) reports.has_ended = is_staged();
    replay.staging.assign(replay.graph.get(), batch_from(staging_, 0, reports));
  }

  // This does not idle the GPU: the model is already queued behind the staging.
  void wait_for_staging() const {
    while (!*is_staged()) {
      const cudaError_t status = cudaEventQuery(finished_.get());
      if (status != cudaErrorNotReady) return check(status);
      std::this_thread::yield();
    }
    std::atomic_thread_fence(std::memory_order_acquire);
  }

  // A lone small output comes back to the host as small inputs go.
  static const DLTensor* relayed_output(const Tensors& tensors) {
    const DLTensor* lone = nullptr;
    for (const DLTensor* tensor : tensors) {
      if (tensor && std::exchange(lone, tensor)) return nullptr;
    }
    return lone && is_on_host(*lone) && ffi::GetDataSize(*lone) <= kRelayBytes ? lone : nullptr;
  }

  // Lists the copies of the outputs in `collecting_`.
  Reports plan_outputs(const Replay& replay, bool is_queued, const Tensors& tensors) {
    char* const relay = relayed_output(tensors) ? static_cast<char*>(relay_.get()) : nullptr;
    collecting_.clear();
    for (size_t i = 0; i < replay.outputs.size(); ++i) {
      if (!tensors[i]) continue;
      const DLTensor &from = replay.outputs[i], &to = *tensors[i];
      TVM_FFI_ICHECK_EQ(ffi::GetDataSize(from), ffi::GetDataSize(to));
      Copy copy = describe_copy(from, address_of(from), is_on_host(to) ? relay : address_of(to),
                                from.dtype);
      copy.watch = watches_[inputs_.size() + i];
      // The GPU reads a host's output for overflow in a small part of the time that the host would.
      if (copy.target || copy.watch) collecting_.push_back(copy);
    }
    // An empty copy still ends the ledger's call.
    if (is_watched_ && collecting_.empty()) collecting_.emplace_back();
    if (!is_queued) std::fill_n(overflow_flags(false), watches_.size(), 0);
    return output_reports(is_queued);
  }

  Reports output_reports(bool is_queued) const {
    return {fault(), {&notes()->ledger, overflow_flags(is_queued)}};
  }

  Notes* notes() const { return static_cast<Notes*>(notes_.get()); }
  Fault* fault() const { return static_cast<Fault*>(reports_.get()); }
  volatile int* is_staged() const { return reinterpret_cast<int*>(fault() + 1); }

  // Queued calls have flags of their own, so that no other call fails for their inputs.
  volatile int* overflow_flags(bool is_queued) const {
    return is_staged() + 1 + is_queued * watches_.size();
  }

  // Waits for `stream`, and starts the ledger afresh at the next call.
  void open_ledger(cudaStream_t stream) {
    const Notes fresh;
    check(cudaMemcpyAsync(notes(), &fresh, sizeof(fresh), cudaMemcpyHostToDevice, stream));
    check(cudaStreamSynchronize(stream));
  }

  template <typename Work>
  Graph record(Work work) {
    cudaStream_t stream = capture_stream_.get();
    // Relaxed, so that the pool may grow and kernels may load during the capture.
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    TVMFFIStreamHandle callers_stream = nullptr;
    TVMFFIEnvSetStream(kDLCUDA, device.device_id, stream, &callers_stream);
    std::exception_ptr failure;
    try {
      Pool::Scope scope(pool_.get());
      work(stream);
    } catch (...) {
      failure = std::current_exception();
    }
    TVMFFIEnvSetStream(kDLCUDA, device.device_id, callers_stream, nullptr);
    cudaGraph_t handle = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &handle);
    Graph graph = own<Graph>(handle);
    if (failure) std::rethrow_exception(failure);
    check(status);
    return graph;
  }

  // A call that was cut short recorded no event, and may yet report a fault.
  void abandon_call() {
    if (auto stream = std::exchange(open_call_, std::nullopt)) open_ledger(*stream);
  }

  void begin_call(cudaStream_t stream) {
    require_no_capture(stream);
    abandon_call();
    open_call_ = stream;
    // A stream orders its own calls. Its id is never used again, as its handle may be.
    unsigned long long id;
    check(cudaStreamGetId(stream, &id));
    if (std::exchange(last_stream_, id) != id) {
      check(cudaStreamWaitEvent(stream, finished_.get(), 0));
    }
  }

  [[noreturn]] void refuse(const Replay& replay, cudaStream_t stream) const {
    const Fault found = *fault();
    Copy copy = staging_[found.copy];
    if (copy.padded_width) copy.source = copy.host_block;
    alignas(8) char value[8];
    check(cudaMemcpyAsync(value, source_of(copy, found.position), copy.from.bits / 8,
                          cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
    inputs_[found.copy].refuse(replay.input_shapes[found.copy], {copy.low, copy.high},
                               found.position, read(value, copy.from).real);
  }

  ffi::Function main_;
  const bool collects_;  // Each graph ends with the copy of its outputs.
  std::shared_ptr<Pool> pool_;
  std::vector<Watch> watches_;
  bool is_watched_ = false;
  DeviceMemory notes_;
  std::vector<Input> inputs_;
  Stream capture_stream_;
  Event finished_;
  MappedMemory reports_;  // A Fault, the flag of the staging, and the flags of overflow.
  MappedMemory relay_;
  std::optional<unsigned long long> last_stream_;
  // The call in progress.
  std::optional<cudaStream_t> open_call_;
  std::vector<Copy> staging_, collecting_;
};

}  // namespace serving
