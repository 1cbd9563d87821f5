// The memory of a model's intermediate tensors.
#pragma once

#include <dlpack/dlpack.h>

#include <vector>

#include "resources.h"

namespace serving {

inline size_t power_of_two_from(size_t least) {
  size_t power = 1;
  while (power < least) power *= 2;
  return power;
}

// A graph holds raw addresses, so a block is never freed while the model lives. The graphs of all
// shapes share the blocks, because only one runs at a time.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // A pool that `grows` meets ever larger shapes, so it rounds its blocks up to powers of two.
  Pool(DLDevice device, bool grows) : device(device), grows_(grows) {}
  const DLDevice device;

  // While one exists, the VM allocates from the pool on this thread.
  struct Scope {
    explicit Scope(Pool* pool) { current = pool; }
    ~Scope() { current = nullptr; }
  };
  static inline thread_local Pool* current = nullptr;

  void* take(size_t bytes) {
    Block* best = nullptr;
    for (Block& block : blocks_) {
      bool fits = !block.taken && block.bytes >= bytes;
      if (fits && (!best || block.bytes < best->bytes)) best = &block;
    }
    if (!best) {
      bytes = grows_ ? power_of_two_from(bytes) : bytes;
      best = &blocks_.emplace_back(Block{allocate(bytes), bytes, false});
    }
    best->taken = true;
    return best->memory.get();
  }

  void give_back(void* data) {
    for (Block& block : blocks_) {
      if (block.memory.get() == data) block.taken = false;
    }
  }

  // A block that goes back when its last owner does.
  std::shared_ptr<void> lend(size_t bytes) {
    return {take(bytes), [pool = shared_from_this()](void* data) { pool->give_back(data); }};
  }

 private:
  const bool grows_;
  struct Block {
    DeviceMemory memory;
    size_t bytes;
    bool taken;
  };
  std::vector<Block> blocks_;
};

}  // namespace serving
