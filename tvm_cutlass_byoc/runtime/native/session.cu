// Captures a model's VM call as a CUDA graph, and replays it. Linked into every model.so.
//
// A call is `launch` and then `collect`, so that the caller allocates the outputs while the GPU
// works. The caller holds a lock over both; an event orders calls that come on different streams.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/cuda/device_guard.h>
#include <tvm/ffi/function.h>

#include <optional>
#include <utility>

#include "input.h"
#include "vm_memory.h"

namespace serving {

// One shape's graph, and the tensors that it reads and writes. Their memory is the session's.
struct Replay {
  Graph captured;
  // The root of `captured`. It fills the inputs' buffers, which saves a launch before the graph's.
  cudaGraphNode_t staging;
  GraphExec graph;
  Batch staged{};  // What `staging` does now.
  std::vector<ffi::Shape> input_shapes;
  std::vector<char*> input_buffers;
  std::vector<Input::Range> input_ranges;
  std::vector<ffi::Shape> output_shapes;
  std::vector<DLTensor> outputs;

  // Whether the tensors have this graph's shapes, and those on the host are dense.
  bool takes(ffi::PackedArgs tensors) const {
    for (size_t i = 0; i < input_shapes.size(); ++i) {
      const DLTensor& tensor = *tensors[i].cast<DLTensor*>();
      const ffi::Shape& shape = input_shapes[i];
      if (!std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.ndim) ||
          (tensor.device.device_type == kDLCPU && !ffi::IsContiguous(tensor))) {
        return false;
      }
    }
    return true;
  }
};

// The input, the position in it and the value that failed a check.
using Refusal = ffi::Optional<ffi::Tuple<int64_t, int64_t, double>>;

using Ranges = ffi::Array<ffi::Tuple<int64_t, int64_t>>;

// For each input and then each output: the fields `limit` and `signs` of its Watch.
using Watches = ffi::Array<ffi::Tuple<double, int>>;

class Session {
 public:
  Session(ffi::Function main, DLDevice device, bool grows, ffi::Array<Input::Spec> inputs,
          const Watches& watches)
      : main_(main), device_(device), pool_(std::make_shared<Pool>(device, grows)) {
    for (const auto& watch : watches) {
      watches_.push_back({watch.get<0>(), watch.get<1>(), int(watches_.size())});
      is_watched_ |= bool(watches_.back());
    }
    redirect_scratch();
    ffi::CUDADeviceGuard guard(device_.device_id);
    for (const Input::Spec& spec : inputs) inputs_.emplace_back(spec, device_);
    capture_stream_ = create<Stream>(cudaStreamCreateWithFlags, cudaStreamNonBlocking);
    staged_ = create<Event>(cudaEventCreateWithFlags, cudaEventDisableTiming);
    finished_ = create<Event>(cudaEventCreateWithFlags, cudaEventDisableTiming);
    reports_ = allocate_mapped(sizeof(Fault) + 2 * watches_.size() * sizeof(int));
    relay_ = allocate_mapped(kRelayBytes);
    std::fill_n(overflow_flags(false), 2 * watches_.size(), 0);
    ledger_ = allocate(sizeof(Ledger));
    open_ledger(capture_stream_.get());
  }

  ~Session() { cudaEventSynchronize(finished_.get()); }

  // `ranges` has the values that each input may hold at these shapes. The graph keeps
  // only the addresses of `weights`.
  Replay capture(const ffi::Array<ffi::Shape>& shapes, const Ranges& ranges,
                 const ffi::Array<ffi::Any>& weights) {
    ffi::CUDADeviceGuard guard(device_.device_id);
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
      launch_batch(batch_from({}, 0, reports()), stream);
      check(cudaEventRecordWithFlags(staged_.get(), stream, cudaEventRecordExternal));
      const std::vector<ffi::AnyView> views(arguments.begin(), arguments.end());
      main_.CallPacked(views.data(), views.size(), &result);
    });
    size_t roots = 1;
    check(cudaGraphGetRootNodes(replay.captured.get(), &replay.staging, &roots));
    replay.graph = create<GraphExec>(cudaGraphInstantiateWithFlags, replay.captured.get(), 0);
    replay.input_shapes.assign(shapes.begin(), shapes.end());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      replay.input_ranges.emplace_back(ranges[i].get<0>(), ranges[i].get<1>());
    }
    auto outputs = result.as<ffi::Tensor>() ? ffi::Array<ffi::Tensor>{result.cast<ffi::Tensor>()}
                                            : result.cast<ffi::Array<ffi::Tensor>>();
    for (const ffi::Tensor& output : outputs) {
      // The tensor itself is not kept: it would hold its block back from the other shapes.
      DLTensor& kept = replay.outputs.emplace_back(*output.GetDLTensorPtr());
      kept.shape = const_cast<int64_t*>(replay.output_shapes.emplace_back(output.shape()).data());
      kept.strides = nullptr;
    }
    return replay;
  }

  void launch(Replay& replay, ffi::PackedArgs tensors) {
    ffi::CUDADeviceGuard guard(device_.device_id);
    cudaStream_t stream = begin_call();
    staging_.clear();
    checks_ = uploads_ = false;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const DLTensor& tensor = *tensors[i].cast<DLTensor*>();
      staging_.push_back(
          inputs_[i].stage(tensor, replay.input_buffers[i], replay.input_ranges[i], stream));
      staging_.back().watch = watches_[i];
      checks_ |= staging_.back().checked;
      uploads_ |= tensor.device.device_type == kDLCPU;
    }
    *fault() = {};
    // Changing a graph delays its launch, and an allocator tends to give the same addresses again.
    if (const Batch batch = batch_from(staging_, 0, reports()); !(batch == replay.staged)) {
      replace_batch(replay.graph.get(), replay.staging, batch);
      replay.staged = batch;
    }
    launch_copies(staging_, Batch::kSize, reports(), stream);
    check(cudaGraphLaunch(replay.graph.get(), stream));
  }

  // Copies the outputs into dense tensors, which are all on the GPU or all on the host. None stands
  // for an output that is not wanted. `is_queued` says that the caller will not wait for the GPU.
  Refusal collect(const Replay& replay, bool is_queued, ffi::PackedArgs tensors) {
    ffi::CUDADeviceGuard guard(device_.device_id);
    cudaStream_t stream = open_call_.value();
    std::vector<size_t> wanted;
    for (size_t i = 0; i < replay.outputs.size(); ++i) {
      if (tensors[i] != nullptr) wanted.push_back(i);
    }
    const bool to_host = tensors[wanted.at(0)].cast<DLTensor*>()->device.device_type == kDLCPU;
    // A lone small output comes back as small inputs go.
    const size_t first_bytes = ffi::GetDataSize(replay.outputs[wanted[0]]);
    const bool relays = to_host && wanted.size() == 1 && first_bytes <= kRelayBytes;
    char* const relay = relays ? static_cast<char*>(relay_.get()) : nullptr;
    std::vector<Copy> copies;
    for (size_t i : wanted) {
      const DLTensor &from = replay.outputs[i], &to = *tensors[i].cast<DLTensor*>();
      TVM_FFI_ICHECK_EQ(ffi::GetDataSize(from), ffi::GetDataSize(to));
      Copy copy =
          describe_copy(from, address_of(from), to_host ? relay : address_of(to), from.dtype);
      copy.watch = watches_[inputs_.size() + i];
      // The GPU reads a host's output for overflow in a small part of the time that the host would.
      if (copy.target || copy.watch) copies.push_back(copy);
    }
    if (is_watched_ && copies.empty()) copies.emplace_back();  // Its launch ends the ledger's call.
    if (!is_queued) std::fill_n(overflow_flags(false), watches_.size(), 0);
    launch_copies(copies, 0, is_watched_ ? reports(overflow_flags(is_queued)) : reports(), stream);
    ++call_;
    for (size_t i : to_host && !relays ? wanted : std::vector<size_t>()) {
      const DLTensor& from = replay.outputs[i];
      check(cudaMemcpyAsync(address_of(*tensors[i].cast<DLTensor*>()), address_of(from),
                            ffi::GetDataSize(from), cudaMemcpyDeviceToHost, stream));
    }
    check(cudaEventRecord(finished_.get(), stream));
    open_call_.reset();
    if (to_host) check(cudaEventSynchronize(finished_.get()));
    if (relays) std::memcpy(address_of(*tensors[wanted[0]].cast<DLTensor*>()), relay, first_bytes);
    // Waiting for the staging does not idle the GPU: the model is already queued behind it.
    if (checks_ || uploads_) check(cudaEventSynchronize(staged_.get()));
    return refusal(stream);
  }

  // The tensors that overflowed: in the call that has just waited for the GPU, or in any queued
  // call since this was last asked, for which it then waits.
  ffi::Optional<ffi::Array<int64_t>> overflowed(bool is_queued) {
    if (is_queued) check(cudaEventSynchronize(finished_.get()));
    std::vector<int64_t> found;
    volatile int* flags = overflow_flags(is_queued);
    for (size_t i = 0; i < watches_.size(); ++i) {
      if (flags[i]) flags[i] = 0, found.push_back(i);
    }
    if (found.empty()) return std::nullopt;
    return ffi::Array<int64_t>(found);
  }

 private:
  Fault* fault() const { return static_cast<Fault*>(reports_.get()); }

  // Queued calls have flags of their own, so that no other call fails for their inputs.
  int* overflow_flags(bool is_queued) const {
    return reinterpret_cast<int*>(fault() + 1) + is_queued * watches_.size();
  }

  Reports reports(int* flags = nullptr) const {
    return {fault(), {static_cast<Ledger*>(ledger_.get()), flags ? call_ : 0, flags}};
  }

  // Waits for `stream`, and starts the ledger afresh at the next call.
  void open_ledger(cudaStream_t stream) {
    const Ledger fresh{call_};
    check(cudaMemcpyAsync(ledger_.get(), &fresh, sizeof(fresh), cudaMemcpyHostToDevice, stream));
    check(cudaStreamSynchronize(stream));
  }

  template <typename Work>
  Graph record(Work work) {
    cudaStream_t stream = capture_stream_.get();
    // Relaxed, so that the pool may grow and kernels may load during the capture.
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    TVMFFIStreamHandle callers_stream = nullptr;
    TVMFFIEnvSetStream(kDLCUDA, device_.device_id, stream, &callers_stream);
    std::exception_ptr failure;
    try {
      Pool::Scope scope(pool_.get());
      work(stream);
    } catch (...) {
      failure = std::current_exception();
    }
    TVMFFIEnvSetStream(kDLCUDA, device_.device_id, callers_stream, nullptr);
    cudaGraph_t handle = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &handle);
    Graph graph = own<Graph>(handle);
    if (failure) std::rethrow_exception(failure);
    check(status);
    return graph;
  }

  cudaStream_t begin_call() {
    auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device_.device_id));
    cudaStreamCaptureStatus capturing;
    check(cudaStreamIsCapturing(stream, &capturing));
    if (capturing != cudaStreamCaptureStatusNone) {
      TVM_FFI_THROW(CutlassError) << "A loaded model replays a CUDA graph of its own, and cannot "
                                     "be captured in another. Call it outside the capture.";
    }
    // A call that was cut short recorded no event, and may yet report a fault.
    if (auto earlier = std::exchange(open_call_, stream)) open_ledger(*earlier);
    // The default stream orders its own calls. Another handle may name two streams in turn.
    if (std::exchange(last_stream_, stream) || stream) {
      check(cudaStreamWaitEvent(stream, finished_.get(), 0));
    }
    return stream;
  }

  Refusal refusal(cudaStream_t stream) const {
    const Fault found = *fault();
    if (!found.raised) return std::nullopt;
    const Copy& copy = staging_[found.copy];
    alignas(8) char value[8];
    check(cudaMemcpyAsync(value, source_of(copy, found.position), copy.from.bits / 8,
                          cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
    return ffi::Tuple<int64_t, int64_t, double>(int64_t(found.copy), int64_t(found.position),
                                                read(value, copy.from).real);
  }

  ffi::Function main_;
  DLDevice device_;
  std::shared_ptr<Pool> pool_;
  std::vector<Watch> watches_;
  bool is_watched_ = false;
  DeviceMemory ledger_;
  uint64_t call_ = 1;
  std::vector<Input> inputs_;
  Stream capture_stream_;
  Event staged_, finished_;
  MappedMemory reports_;  // A Fault, and then the flags of overflow.
  MappedMemory relay_;
  cudaStream_t last_stream_ = nullptr;
  // The call in progress.
  std::optional<cudaStream_t> open_call_;
  std::vector<Copy> staging_;
  bool checks_ = false, uploads_ = false;
};

// Returns (launch, collect, the outputs' shapes).
ffi::Array<ffi::Any> capture(std::shared_ptr<Session> session, ffi::Array<ffi::Shape> shapes,
                             Ranges ranges, ffi::Array<ffi::Any> weights) {
  auto replay = std::make_shared<Replay>(session->capture(shapes, ranges, weights));
  auto launch = [=](ffi::PackedArgs inputs, ffi::Any* declined) {
    const bool takes = replay->takes(inputs);
    if (takes) session->launch(*replay, inputs);
    *declined = !takes;
  };
  auto collect = [=](ffi::PackedArgs arguments, ffi::Any* refusal) {
    *refusal = session->collect(*replay, arguments[0].cast<bool>(), arguments.Slice(1));
  };
  return ffi::Array<ffi::Any>{ffi::Function::FromPacked(launch), ffi::Function::FromPacked(collect),
                              ffi::Array<ffi::Shape>(replay->output_shapes)};
}

// Returns (capture, overflowed).
ffi::Array<ffi::Function> open_session(ffi::Function main, DLDevice device, bool grows,
                                       ffi::Array<Input::Spec> inputs, Watches watches) {
  auto session = std::make_shared<Session>(main, device, grows, inputs, watches);
  return {ffi::Function::FromTyped(
              [=](ffi::Array<ffi::Shape> shapes, Ranges ranges, ffi::Array<ffi::Any> weights) {
                return capture(session, shapes, ranges, weights);
              }),
          ffi::Function::FromTyped([=](bool is_queued) { return session->overflowed(is_queued); })};
}

int64_t count_handles() { return live_handles; }

}  // namespace serving

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tvm_cutlass_open_session_3, serving::open_session);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(tvm_cutlass_count_handles, serving::count_handles);
