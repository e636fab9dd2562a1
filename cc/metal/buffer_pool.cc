#include "metal/buffer_pool.h"

#include "../executor.h"

#include <iterator>
#include <stdexcept>

#include "metal/loop_scratch.h"

namespace jmo::metal {
namespace {

// Metal's validation wants room for one element of the argument's type, which may be a struct.
constexpr uint64_t kPlaceholderBytes = 4096;
// The pool holds at most this fraction of the memory that the GPU can use.
constexpr uint64_t kIdleFraction = 4;

// Null unless the buffer really has the memory.
Owned<MTL::Buffer> new_buffer(MTL::Device* device, uint64_t size) {
  auto buffer = own(device->newBuffer(size, MTL::ResourceStorageModeShared));
  return buffer && buffer->length() >= size && buffer->contents() ? buffer : nullptr;
}

}  // namespace

BufferPool::BufferPool(MTL::Device* device)
    : device_(device), placeholder_(allocate(kPlaceholderBytes, "a placeholder")) {}

Owned<MTL::Buffer> BufferPool::borrow(uint64_t size, const char* purpose) {
  bool is_large = size > device_->recommendedMaxWorkingSetSize() / kIdleFraction;
  Owned<MTL::Buffer> buffer = is_large ? LoopScratch::of_process().take(size) : take_idle(size);
  if (!buffer) buffer = allocate(size, purpose);
  return {buffer.get(), [this, buffer, is_large](MTL::Buffer*) {
            is_large ? LoopScratch::of_process().keep(buffer) : keep(buffer);
          }};
}

Owned<MTL::Buffer> BufferPool::allocate(uint64_t size, const char* purpose) {
  std::string wanted = std::string(purpose) + " of " + std::to_string(size) + " bytes";
  if (uint64_t limit = device_->maxBufferLength(); size > limit) {
    throw std::runtime_error(wanted + " is past this GPU's limit of " + std::to_string(limit) +
                             " for one buffer");
  }
  auto buffer = new_buffer(device_, size);
  if (buffer) return buffer;
  drop_idle();
  buffer = new_buffer(device_, size);
  if (!buffer) throw OutOfMemory("out of GPU memory for " + wanted);
  return buffer;
}

void BufferPool::drop_idle() {
  LoopScratch::of_process().release();
  std::lock_guard<std::mutex> lock(mutex_);
  idle_.clear();
}

Owned<MTL::Buffer> BufferPool::take_idle(uint64_t size) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (auto fit = idle_.lower_bound(size); fit != idle_.end()) return idle_.extract(fit).mapped();
  // The new buffer replaces a smaller one, so there are never more than were in use at once.
  if (!idle_.empty()) idle_.erase(std::prev(idle_.end()));
  return nullptr;
}

void BufferPool::keep(const Owned<MTL::Buffer>& buffer) {
  std::lock_guard<std::mutex> lock(mutex_);
  uint64_t held = buffer->length();
  for (const auto& idle : idle_) held += idle.first;
  if (held <= device_->recommendedMaxWorkingSetSize() / kIdleFraction) {
    idle_.emplace(buffer->length(), buffer);
  }
}

}  // namespace jmo::metal
