// Tells a value that outgrew its type from one that the call's own inputs brought.
//
// The copy of the inputs runs first, and notes what it saw under the number of the call. The copy
// of the outputs reads those notes, and advances the number. Nothing needs a reset between calls,
// and a copy in a graph keeps its arguments, so a call costs no further launch.
#pragma once

#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <iomanip>

#include "manifest.h"

namespace serving {

// The bits of `Watch::signs`.
enum Sign : int { kNaN = 1, kPlusInf = 2, kMinusInf = 4 };

// An input this low is a mask's fill, and may become -inf in a narrower type.
constexpr double kMaskFill = -1e9;

struct Watch {
  double limit;  // The largest magnitude that is in range, or 0 for a tensor that is not watched.
  int signs;     // For an output, the values that show an overflow.
  int tensor;    // Its place among the model's inputs, followed by its outputs.

  __host__ __device__ explicit operator bool() const { return limit > 0; }
};

inline std::vector<Watch> watches_of(const Manifest& manifest) {
  std::vector<Watch> watches;
  for (const TensorSpec& spec : manifest.inputs) {
    watches.push_back({spec.limit, 0, int(watches.size())});
  }
  for (const TensorSpec& spec : manifest.outputs) {
    int signs = 0;
    for (const std::string& value : spec.overflow_shows_as) {
      signs |= value == "nan" ? kNaN : value == "+inf" ? kPlusInf : kMinusInf;
    }
    const double largest_finite = spec.dtype.bits == 64 ? DBL_MAX : FLT_MAX;
    watches.push_back({signs ? largest_finite : 0, signs, int(watches.size())});
  }
  return watches;
}

// Clears the flags, of which there is one for each watch, and throws if any was raised.
inline void raise_overflow(const Manifest& manifest, volatile int* flags, const char* call) {
  const TensorSpec* input = nullptr;
  std::vector<std::string> outputs;
  auto take = [&flags] { return *flags++ ? flags[-1] = 0, true : false; };
  for (const TensorSpec& spec : manifest.inputs) {
    if (take() && !input) input = &spec;
  }
  for (const TensorSpec& spec : manifest.outputs) {
    if (take()) outputs.push_back("'" + spec.name + "'");
  }
  if (input) {
    fail(TVM_CUTLASS_OVERFLOW, "In ", call, ", the input '", input->name, "' held a value past ",
         std::setprecision(6), input->limit,
         ", which is out of the range of this build. Scale the input, or compile with "
         "dtype=\"bfloat16\" or, in fp8, with a calibration that holds such values.");
  }
  if (!outputs.empty()) {
    fail(TVM_CUTLASS_OVERFLOW, "In ", call, ", the output ", joined(outputs),
         " held NaN or inf, though every input was finite. Unless the model itself gives that, a "
         "value outgrew float16: compile it with dtype=\"bfloat16\". `tvm-cutlass check FOLDER "
         "--against MODEL --inputs FILE` names the tensor.");
  }
}

// A session's notes, in the GPU's memory. Calls count from 1.
struct Ledger {
  uint64_t call = 1;
  uint64_t staged = 0;   // The last call whose inputs were copied.
  uint64_t excused = 0;  // The last call with NaN, an infinity or a refused value among its inputs.
  uint64_t out_of_range = 0;  // The last call with a finite input past its limit.
  int input = 0;              // The input that was past its limit.
};

// One launch's view of the ledger. `flags` is set only for the copy of the outputs.
struct Overflows {
  volatile Ledger* ledger;
  volatile int* flags;  // A flag in the host's memory for each input and output.

  __device__ void inspect(const Watch& watch, double value) const {
    if (std::abs(value) <= watch.limit) return;
    if (flags) {
      const Sign sign = value > 0 ? kPlusInf : value < 0 ? kMinusInf : kNaN;
      if ((watch.signs & sign) && ledger->excused != ledger->staged) flags[watch.tensor] = 1;
    } else if (value > kMaskFill && value < INFINITY) {
      ledger->out_of_range = ledger->call;
      ledger->input = watch.tensor;
    } else {
      excuse_call();
    }
  }

  __device__ void excuse_call() const { ledger->excused = ledger->call; }

  // One thread of the inputs' copy calls this, and then one of the outputs'.
  __device__ void advance() const {
    if (!flags) return void(ledger->staged = ledger->call);
    if (ledger->out_of_range == ledger->staged) flags[ledger->input] = 1;
    ledger->call = ledger->staged + 1;
  }
};

}  // namespace serving
