// One call's command buffers. macOS kills one that runs for long, so each has a budget of time.
//
// One runs while the next is encoded. If the next starts an op, it is queued behind the first,
// since an op stays inside its arrays whatever they hold. If it starts within an op, it is committed
// only once the first has succeeded: its kernels would take unwritten scratch for indices.
#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <stdexcept>
#include <string_view>

#include "../executor.h"
#include "metal/device.h"

namespace jmo::metal {

// It must not outlive the autorelease pool, which owns its command buffers and encoders.
class Submission {
 public:
  Submission(Device& device, uint64_t budget_microseconds);
  Submission(const Submission&) = delete;
  Submission& operator=(const Submission&) = delete;
  // Waits even after an error, or the GPU would write to memory that XLA has taken back.
  ~Submission();

  // Where to encode a dispatch. It runs after all earlier ones.
  // Throws if earlier work is found to have failed.
  MTL::ComputeCommandEncoder* encoder_for(std::string_view kernel, const Dispatch& dispatch);

  // Waits for all the work, and throws if any of it failed.
  void finish();

 private:
  struct Batch {
    MTL::CommandBuffer* commands = nullptr;
    std::set<std::string_view> kernels;
    uint64_t microseconds = 0;
    bool starts_op = false;
  };

  void open();
  void commit();
  // Waits until no more than this many are left.
  void await_queued(size_t left);
  [[noreturn]] static void throw_failure(const Batch& batch);

  Device& device_;
  Owned<MTL::CommandQueue> queue_;
  uint64_t budget_;
  uint64_t dispatches_ = 0;
  bool has_committed_ = false;
  std::deque<Batch> queued_;
  Batch next_;
  MTL::ComputeCommandEncoder* encoder_ = nullptr;  // the next batch's
};

}  // namespace jmo::metal
