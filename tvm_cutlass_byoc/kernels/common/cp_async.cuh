// The copy from global to shared memory that every card since Ampere has.
#pragma once

#include <cstdint>

namespace tvm_cutlass {

// Writes zeros, and reads nothing, unless `is_inside`.
__device__ inline void copy_16_bytes(void* to, void const* from, bool is_inside) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; "
      "}" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
      "l"(from), "r"(uint32_t(is_inside)));
}

}  // namespace tvm_cutlass
