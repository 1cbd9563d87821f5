// The memory of a model's intermediate tensors.
#pragma once

#include <dlpack/dlpack.h>

#include <vector>

#include "resources.h"

namespace serving {

// A graph holds raw addresses, so a block is never freed while the model lives. The graphs of all
// shapes share the blocks, because only one runs at a time.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(DLDevice device) : device(device) {}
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
    if (!best) best = &blocks_.emplace_back(Block{allocate(bytes), bytes, false});
    best->taken = true;
    return best->memory.get();
  }

  void give_back(void* data) {
    for (Block& block : blocks_) {
      if (block.memory.get() == data) block.taken = false;
    }
  }

 private:
  struct Block {
    DeviceMemory memory;
    size_t bytes;
    bool taken;
  };
  std::vector<Block> blocks_;
};

}  // namespace serving
