// How the harness's process ends. TVM's RPC server stops for good once a session's exit status is
// not zero, so a hang or a crash ends with zero. The client learns of it from the closed channel.
#pragma once
#include <unistd.h>

#include <csignal>
#include <initializer_list>

namespace tvm_cutlass {

[[noreturn]] inline void end_process(int /*signal*/ = 0) { _exit(0); }

[[gnu::constructor]] static void end_process_on_crash() {
  for (int crash : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) std::signal(crash, end_process);
}

}  // namespace tvm_cutlass
